"""The planted run under each trainer. Each function returns the trainer, its model and `fit`."""

import lightning
import torch
import transformers

from .planted import FAULT_STEP, ROWS, Batches, Net, optimizer_for


def hugging_face(folder, fault, steps, at=FAULT_STEP, accumulate=1, **options):
    model = Net(fault, at)
    arguments = transformers.TrainingArguments(
        str(folder / "trainer"),
        max_steps=steps // accumulate,
        per_device_train_batch_size=ROWS,
        gradient_accumulation_steps=accumulate,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **{"save_strategy": "no", "logging_strategy": "no", **options},
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=torch.utils.data.default_collate,
        train_dataset=Batches(fault, steps, at),
        optimizers=optimizer_for(model, fault),
    )
    return trainer, model, trainer.train


class Lit(Net, lightning.LightningModule):
    def training_step(self, batch, batch_idx):
        loss = self(**batch)["loss"]
        self.log("loss", loss, on_epoch=True, batch_size=ROWS)
        return loss

    def configure_optimizers(self):
        optimizer, schedule = optimizer_for(self, self.fault)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def lightning_trainer(folder, fault, steps, at=FAULT_STEP, accumulate=1, **options):
    model = Lit(fault, at)
    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=accumulate,
        gradient_clip_val=1.0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"enable_checkpointing": False, **options},
    )
    loader = torch.utils.data.DataLoader(Batches(fault, steps, at), ROWS)
    return trainer, model, lambda: trainer.fit(model, loader)
