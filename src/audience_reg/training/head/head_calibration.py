"""Goes once the trainer calls `output_map.calibrate`."""

from typing import Any

import numpy as np

from audience_reg.training.head.output_map import calibrate


def calibrate_on_rows(model: Any, task: Any, labels: np.ndarray, logits: Any) -> None:
    calibrate(model, labels, lambda: logits(np.arange(len(labels))))
