"""Lightning's own Trainer, with its own checkpoints.

python examples/stock_trainer.py DATA_PATH NEW_FOLDER
"""

import sys

from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

import blt


def main(data_path: str, folder: str, steps: int = 200) -> None:
    lm = blt.build("model=blt_micro", "patcher=space")
    module = blt.lightning.Module(lm, "optimizer=muon")
    data = blt.lightning.DataModule(lm, f"data.path={data_path}", "trainer.batch_bytes=2048")
    best = ModelCheckpoint(folder, monitor="valid_bpb")
    trainer = Trainer(
        max_steps=steps,
        val_check_interval=steps // 4,
        check_val_every_n_epoch=None,
        callbacks=[best],
        default_root_dir=folder,
    )
    trainer.fit(module, data)
    print(blt.load(best.best_model_path).generate("The ", 60, seed=0))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
