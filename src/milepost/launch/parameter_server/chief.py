"""The chief beside parameter servers. It trains like a worker, and the usual loop saves and stops around its steps."""

import functools
import math
from collections.abc import Callable, Sequence

from milepost.data.base import MicroBatch
from milepost.launch.parameter_server.client import Client, OnServers, shapes_of
from milepost.launch.parameter_server.coordinator import Coordinator
from milepost.launch.parameter_server.servers import Servers, spread
from milepost.notices import say
from milepost.runtime import codec
from milepost.spec.specs import RunConfig
from milepost.state import weights
from milepost.state.optimizer_state import settings_of
from milepost.train.state import TaskState


class ChiefStrategy(OnServers):
    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__(coordinator.place)
        self.coordinator = coordinator
        self.fetch: Callable[[], None] = lambda: None
        """Until the chief has handed the parameters over, it has them itself."""

    def synchronize(self) -> None:
        self.fetch()

    def release(self) -> None:
        self.coordinator.dismiss()


class Chief(Client):
    def __init__(self, strategy: ChiefStrategy, config: RunConfig, state: TaskState) -> None:
        place, parameters = strategy.place, weights.parameters_of(state.model)
        homes = spread({name: item.nbytes for name, item in parameters.items()}, len(place.servers))
        connect = functools.partial(Servers, place, config, homes, config.join_timeout_secs)
        super().__init__(state, strategy, connect)
        say("training is asynchronous, so no two runs give the same weights, and a resume is not bit for bit")
        self._coordinator, self._config, self._control, self._first = (
            strategy.coordinator,
            config,
            connect(),
            state.step,
        )
        self._held: list[str | None] = []
        """The chief's own update, if the others reached the limit while it was being computed."""
        self._groups: list[int] = []
        self._hand_over()
        strategy.fetch = self._fetch
        rest = {name: item for name, item in state.model.state_dict().items() if name not in parameters}
        welcome = {
            "shapes": shapes_of(state.model),
            "homes": homes,
            "first": state.step,
            "horizon": state.optimizers.horizon,
            "buffers": {weights.plain_name(name): item for name, item in rest.items()},
            "data": state.source.state_dict(),
            "task": state.task.state_dict(),
            "modes": state.changed_modes(),
        }
        self._coordinator.begin(state.step, codec.copied(welcome, "the model's state"), self._apply)
        state.source.deal(self._coordinator.on_number)

    def _hand_over(self) -> None:
        shapes, average, optimizers = shapes_of(self.state.model), self.state.average, self.state.ctx.optimizers
        self._control.ask_each(
            "load",
            (
                (
                    shapes,
                    own,
                    {
                        key: {name: each.state[item] for name, item in own.items() if item in each.state}
                        for key, each in optimizers.items()
                    },
                    (self.state.step, average.weights(own)) if average else None,
                )
                for own in self._control.parts(self.parameters)
            ),
        )

    def _apply(self, step: int, token: str | None) -> None:
        self.state.optimizers.advance(step, self.state.source.epoch)
        if token is None:
            return
        groups = {key: optimizer.param_groups for key, optimizer in self.state.ctx.optimizers.items()}
        settings = {key: settings_of(optimizer) for key, optimizer in self.state.ctx.optimizers.items()}
        members = None
        if self._groups != (counts := list(map(len, groups.values()))):
            self._groups = counts
            members = {
                key: [[self._names[id(item)] for item in group["params"]] for group in own]
                for key, own in groups.items()
            }
        gone, self._coordinator.gone = self._coordinator.gone, []
        self._control.ask_all("apply", token, settings, members, gone)

    def _limit(self) -> float:
        """The next step at which the loop has something to do."""
        config, step, source = self._config, self.state.step, self.state.source
        limits: list[float | None] = [self.state.spec.max_steps]
        if every := config.save_checkpoints_steps:
            limits.append(step - step % every + every)
        if source.seeks and (self.state.spec.max_epochs or config.save_checkpoints_epochs):
            limits.append(step + (source.steps_until(source.epoch + 1) or 0))
        return min(filter(None, limits), default=math.inf)

    def _step(self, stopping: Callable[[], bool]) -> bool:
        coordinator, before = self._coordinator, self.state.step
        with coordinator.opened(self._limit()):
            self._commit()
            if not super()._step(stopping) and self.state.out_of_data():
                coordinator.await_workers()
        self._catch_up()
        return self.state.step > before

    def _commit(self) -> None:
        if self._held and self._coordinator.commit(self._held[0]):
            self._held.clear()

    def _update(self, pieces: Sequence[MicroBatch]) -> None:
        self._held = [self._stage(pieces)]
        self._commit()
        self._coordinator.shut()
        if self.state.average:
            self.state.average.update()  # For the buffers, which are the chief's own.
        self.state.meter.examples += (self._coordinator.step - self.state.step - 1) * sum(
            piece.examples for piece in pieces
        )
        self._catch_up()

    def _catch_up(self) -> None:
        self.state.ctx.step = self._coordinator.step
        self.state.source.settle(self.state.step - self._first)
        if self.state.ctx.stop_request is None:
            self.state.ctx.stop_request = self._coordinator.stop_request

    def _fetch(self) -> None:
        for own, states, groups, averaged in self._control.ask_all("snapshot"):
            for name, value in own.items():
                self.parameters[name].data.copy_(value)
            for key, state in states.items():
                self.state.ctx.optimizers[key].state.update({self.parameters[name]: it for name, it in state.items()})
            for (key, index), values in groups.items():
                self.state.ctx.optimizers[key].param_groups[index].update(values)
            if self.state.average:
                self.state.average.restore(self.state.step, averaged)
