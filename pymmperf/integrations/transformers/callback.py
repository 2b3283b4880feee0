"""`PatchCallback`. This is the only module that imports transformers when it is imported."""

import inspect
from typing import Any

from transformers import TrainerCallback

from pymmperf.integrations.transformers.handle import PatchHandle
from pymmperf.integrations.transformers.patch import patch_model
from pymmperf.integrations.transformers.stacks import calling_trainer, trains


class PatchCallback(TrainerCallback):
    """Calls `patch_model(trainer.model, trainer=trainer, **options)` for the Trainer that it is given to.

    `balance_encoder` defaults to True for every family. It patches when the trainer is made. If it is added later,
    or `model_init` or `use_liger_kernel` is still to change the model, it patches when training begins.

    Raises:
        TypeError: for an option that `patch_model` lacks.

    Example:
        >>> import tempfile, transformers
        >>> config = transformers.LlamaConfig(hidden_size=32, intermediate_size=8, num_hidden_layers=1, vocab_size=9)
        >>> arguments = transformers.TrainingArguments(tempfile.gettempdir(), use_cpu=True)
        >>> callback = pymmperf.PatchCallback(balance_tokens=True)
        >>> trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, callbacks=[callback])
        >>> callback.handle.applied
        ('fuse_loss', 'balance_tokens')
    """

    def __init__(self, **options: Any) -> None:
        inspect.signature(patch_model).bind(None, trainer=None, **options)
        options.setdefault("balance_encoder", True)
        self._options, self._model = options, None
        self.handle: PatchHandle | None = None
        """What `patch_model` has returned."""

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self._trainer()
        if trainer.model_init is None and not args.use_liger_kernel:
            self._patch(trainer)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self._trainer()
        if not trains(trainer, self._model):
            self._patch(trainer)

    def _patch(self, trainer: Any) -> None:
        if self.handle is not None and trainer.model_init is not None:
            self.handle.remove()  # The trainer has dropped the earlier model, but keeps that patch's overrides.
        self.handle, self._model = patch_model(trainer.model, trainer=trainer, **self._options), trainer.model

    @staticmethod
    def _trainer() -> Any:
        if (caller := calling_trainer()) is None:
            raise RuntimeError("PatchCallback was not called by a transformers.Trainer; use patch_model instead")
        return caller.trainer
