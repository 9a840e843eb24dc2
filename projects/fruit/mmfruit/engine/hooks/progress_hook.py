"""A run's progress bar."""

from typing import Any, override

from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from mmfruit.utils.progress import create_progress_bar


@HOOKS.register_module()
class ProgressHook(Hook):
    """Shows one progress bar for the whole run, with the remaining time."""

    @override
    def before_train(self, runner: Any) -> None:
        bar_format = "train {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}"
        self.bar = create_progress_bar(
            total=1, initial=runner.train_loop.progress, bar_format=bar_format, smoothing=0, disable=runner.rank > 0
        )
        self.validation_text = ""

    @override
    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        loss = runner.message_hub.get_scalar("train/loss").mean(20)
        self.bar.set_postfix_str(f"epoch {runner.epoch + 1}, loss {loss:.2f}{self.validation_text}", refresh=False)
        self.bar.update(runner.train_loop.progress - self.bar.n)

    @override
    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        self.validation_text = f", val AP50 {100 * metrics['ap50']:.1f}"

    @override
    def after_train(self, runner: Any) -> None:
        self.close_progress(runner)

    def close_progress(self, runner: Any) -> None:
        """Close the bar. The runner calls this on an error too, so that the message starts on a new line."""
        if hasattr(self, "bar"):
            self.bar.close()
