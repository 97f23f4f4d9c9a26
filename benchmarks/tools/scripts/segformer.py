"""The Hugging Face Trainer on SegFormer-B0 and CamVid at 512 x 512, from random weights."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

data, steps = Path(sys.argv[1]), int(sys.argv[2])


def sample(file):
    image = np.array(Image.open(file).resize((512, 512)))
    mask = Image.open(data / f"{file.parent.name}annot" / f"{file.stem}.png")
    labels = torch.from_numpy(np.array(mask.resize((512, 512), Image.NEAREST))).long()
    return {"pixel_values": torch.from_numpy(image).permute(2, 0, 1) / 255, "labels": labels}


transformers.set_seed(0)
config = transformers.SegformerConfig(num_labels=11, semantic_loss_ignore_index=11)
train, val = ([*map(sample, sorted((data / part).iterdir())[:32])] for part in ("train", "val"))
options = transformers.TrainingArguments("out", max_steps=steps, use_cpu=True, report_to="none")
model = transformers.SegformerForSemanticSegmentation(config)
trainer = transformers.Trainer(model, options, train_dataset=train, eval_dataset=val[:8])
trainer.train()
print(trainer.evaluate())
