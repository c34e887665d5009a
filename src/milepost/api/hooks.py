"""Ready-made hooks."""

from milepost.notices import say
from milepost.runtime.distributed import sharding
from milepost.settings import Location
from milepost.spec.hooks import Context, Hook
from milepost.state.tensor_files import serialize
from milepost.state.weights import weights_of
from milepost.storage.opening import open_files


class DumpParameters(Hook):
    """Writes the model's tensors when training or an evaluation ends, for `milepost diff` to compare.

    The files are `train-<step>.safetensors` and `eval-<name>-<step>.safetensors`, in `folder` or else `RUN/dumps`.
    """

    def __init__(self, folder: Location | None = None) -> None:
        self._folder = folder

    def end(self, ctx: Context) -> None:
        tensors = {name: sharding.whole(tensor) for name, tensor in weights_of(ctx.model).items()}
        if not ctx.is_chief:
            return
        store = open_files(self._folder or f"{ctx.model_dir}/dumps")
        name = f"{'train' if ctx.mode == 'train' else f'eval-{ctx.name}'}-{ctx.step}.safetensors"
        store.publish(name, serialize(tensors))
        say(f"dumped the parameters to {store.url(name)}")
