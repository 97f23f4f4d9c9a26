"""The Hugging Face Trainer on SegFormer."""

import tempfile

import torch
import transformers

import memfit


def train(model, data, folder, resume=None, **options):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_grad_norm=0.1,
        report_to="none",
        **options,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


if __name__ == "__main__":
    config = transformers.SegformerConfig(num_labels=2)
    model = memfit.wrap(transformers.SegformerForSemanticSegmentation(config), budget="200MB")
    data = [{"pixel_values": x, "labels": (x[0] > 0).long()} for x in torch.randn(16, 3, 256, 256)]
    with tempfile.TemporaryDirectory() as folder:
        train(model, data, folder, num_train_epochs=1)
    print(memfit.plan_of(model))
