"""The chief's learner. It trains like a worker, and the usual loop saves and stops around its steps."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from milepost.data.base import MicroBatch
from milepost.launch.parameter_server.client import Client
from milepost.launch.parameter_server.coordinator import Coordinator
from milepost.launch.parameter_server.servers import Servers, spread
from milepost.notices import say
from milepost.runtime import codec
from milepost.state import weights
from milepost.train.optimizers import settings_of


class ChiefLearner(Client):
    def __init__(self, coordinator: Coordinator, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._coordinator, self.ctx.ranks = coordinator, len(coordinator.place.trainers)
        self.facts = {**self.facts, "stack": {**self.facts["stack"], "distribute": "parameter servers"}}
        self._held: list[str | None] = []
        """The chief's own update, if the others reached the limit while it was being computed."""
        self._groups: list[int] = []

    def start(self) -> None:
        super().start()
        coordinator, place = self._coordinator, self._coordinator.place
        say("training is asynchronous, so no two runs give the same weights, and a resume is not bit for bit")
        homes = spread({name: item.nbytes for name, item in self.parameters.items()}, len(place.servers))
        self.servers, self._control = (
            Servers(place, self.config, homes, self.config.join_timeout_secs) for _ in range(2)
        )
        self._hand_over()
        self._first = self.step
        rest = {name: item for name, item in self.model.state_dict().items() if name not in self.parameters}
        welcome = {
            "shapes": self.shapes(),
            "homes": homes,
            "first": self.step,
            "horizon": self.schedule.horizon,
            "buffers": {weights.plain_name(name): item for name, item in rest.items()},
            "data": self.source.state_dict(),
            "task": self.task_state(),
            "modes": self.state_dict()["modes"],
        }
        coordinator.begin(self.step, codec.copied(welcome, "the model's state"), self._apply)
        self.source.deal(coordinator.on_number)

    def _hand_over(self) -> None:
        shapes, average, optimizers = self.shapes(), self.average, self.schedule.optimizers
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
                    (self.step, average.weights(own)) if average else None,
                )
                for own in self._control.parts(self.parameters)
            ),
        )

    def _apply(self, step: int, token: str | None) -> None:
        self.schedule.advance(step)
        if token is None:
            return
        groups = {key: optimizer.param_groups for key, optimizer in self.schedule.optimizers.items()}
        settings = {key: settings_of(optimizer) for key, optimizer in self.schedule.optimizers.items()}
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
        config, step, source = self.config, self.step, self.source
        limits: list[float | None] = [self.spec.max_steps]
        if every := config.save_checkpoints_steps:
            limits.append(step - step % every + every)
        if source.seeks and (self.spec.max_epochs or config.save_checkpoints_epochs):
            limits.append(step + (source.steps_until(source.epoch + 1) or 0))
        return min(filter(None, limits), default=math.inf)

    def advance(self, stopping: Callable[[], bool] = lambda: False) -> bool:
        coordinator, before = self._coordinator, self.step
        with coordinator.opened(self._limit()):
            self._commit()
            if not super().advance(stopping) and self.out_of_data():
                coordinator.await_workers()
        self._catch_up()
        return self.step > before

    def _commit(self) -> None:
        if self._held and self._coordinator.commit(self._held[0]):
            self._held.clear()

    def _update(self, pieces: Sequence[MicroBatch]) -> None:
        self._held = [self._stage(pieces)]
        self._commit()
        self._coordinator.shut()
        if self.average:
            self.average.update()  # For the buffers, which are the chief's own.
        self.examples += (self._coordinator.step - self.step - 1) * sum(piece.examples for piece in pieces)
        self._catch_up()

    def _catch_up(self) -> None:
        self.ctx.step = self._coordinator.step
        self.source.settle(self.step - self._first)
        if self.ctx.stop_request is None:
            self.ctx.stop_request = self._coordinator.stop_request

    def state_to_save(self) -> dict[str, Any]:
        for own, states, groups, averaged in self._control.ask_all("snapshot"):
            for name, value in own.items():
                self.parameters[name].data.copy_(value)
            for key, state in states.items():
                self.schedule.optimizers[key].state.update({self.parameters[name]: it for name, it in state.items()})
            for (key, index), values in groups.items():
                self.schedule.optimizers[key].param_groups[index].update(values)
            if self.average:
                self.average.restore(self.step, averaged)
        return self.state_dict()

    def release(self) -> None:
        self._coordinator.dismiss()
        super().release()
