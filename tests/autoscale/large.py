"""A transformer whose weights exceed its budget, and loops that know nothing of that."""

import torch
from torch import nn
from torch.nn import functional as F

from tests import parity

WIDTH, TOKENS, WORDS = 128, 6, 200


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


class Transformer(nn.Module):
    """Its classifier is tied to its embedding."""

    def __init__(self, depth):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.embedding.weight = self.head.weight

    def forward(self, words):
        return self.head(self.blocks(self.embedding(words)))


def transformer(depth=8):
    torch.manual_seed(0)
    return Transformer(depth).double()


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


def sentences(seed, count=4):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(WORDS, (2, count, TOKENS), generator=generator).unbind()


def word_loss(logits, words):
    return F.cross_entropy(logits.flatten(0, 1), words.flatten())


def adamw(model, **options):
    """A large epsilon keeps it from magnifying rounding."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.optim.AdamW(trained, 1e-2, eps=1e-4, **options)


def train(model, optimizer, backward=None, steps=range(3), accumulated=1, after=lambda: None):
    device = next(model.parameters()).device
    for step in steps:
        for part in range(accumulated):
            words, wanted = (each.to(device) for each in sentences(10 * step + part))
            if backward:
                backward(words, wanted)
            else:
                word_loss(model(words), wanted).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
        optimizer.zero_grad()
        after()
    return model


def assert_same_weights(model, twin):
    ours, plain = ({k: v.cpu() for k, v in m.state_dict().items()} for m in (model, twin))
    parity.assert_same(ours, plain)
