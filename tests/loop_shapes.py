"""Training loops as people write them. Each calls `tick` wherever a test may kill it, and returns what it trained."""

import contextlib
import os
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import milepost as mp

from support import Augmented, points


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3))


def seeded():
    torch.manual_seed(1)
    np.random.seed(1)
    random.seed(1)
    return network()


def loader(workers=0, **settings):
    """Six batches."""
    return DataLoader(Augmented(36), 6, shuffle="sampler" not in settings, num_workers=workers, **settings)


def score(model):
    x, y = points(20, 1).tensors
    return {"loss": F.cross_entropy(model(x), y, reduction="none"), "accuracy": model(x).argmax(1) == y}


def session_of(run, model, every=2, **state):
    """The evaluation is inline, so a checkpoint is on disk before the next tick."""
    config = mp.RunConfig(run, save_checkpoints_steps=every, keep_checkpoint_max=None, save_summary_steps=1)
    return mp.Session(config, model, state=state, evaluate=mp.EvalSpec(score=score))


def update(model, optimizer, x, y):
    optimizer.zero_grad()
    (loss := F.cross_entropy(model(x), y)).backward()
    optimizer.step()
    return loss


def nested(run, tick, workers=0, epochs=3):
    """With code before and after the inner loop, which draws random numbers and uses the inner loop's variables."""
    model, data, notes = seeded(), loader(workers), {"begun": 0, "losses": [], "sum": 0.0}
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    with session_of(run, model, optimizer=optimizer, scheduler=scheduler, notes=notes) as session:
        for epoch in session.epochs(epochs):
            notes["begun"] += 1
            before, scale = notes["sum"], 1 + torch.rand(()) / notes["begun"]
            optimizer.param_groups[0]["weight_decay"] += 0.01
            tick()
            for x, y in session.batches(data):
                loss = update(model, optimizer, scale * x, y)
                notes["sum"] += loss.item()
                session.log(loss=loss)
                tick()
            scheduler.step()
            notes["losses"].append((epoch, session.index, loss.item(), notes["sum"] - before, random.random()))
            tick()
    return mp.fingerprint(model), notes, session.step


def flat(run, tick, workers=0, steps=15):
    model = seeded()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20)
    with session_of(run, model, optimizer=optimizer, scheduler=scheduler) as session:
        for x, y in session.batches(loader(workers), max_steps=steps):
            session.log(loss=update(model, optimizer, x, y))
            scheduler.step()
            tick()
    return mp.fingerprint(model), session.step


def accumulating(run, tick, workers=0):
    """Four batches to an update, so that two are left over at the end of each epoch, and go into the next update."""
    model, data = seeded(), loader(workers)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with session_of(run, model, every=1, optimizer=optimizer) as session:
        batches = session.batches(data)
        for _ in session.epochs(3):
            for x, y in batches:
                F.cross_entropy(model(x), y).backward()
                tick()
                if (session.index + 1) % 4 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
    return mp.fingerprint(model), session.step


def scaled(run, tick, workers=0):
    """The scale keeps growing until the gradients overflow."""
    model, data, notes = seeded(), loader(workers), {"skipped": 0}
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**14, growth_interval=2, growth_factor=4.0)
    with session_of(run, model, optimizer=optimizer, scaler=scaler, notes=notes) as session:
        for _ in session.epochs(3):
            for x, y in session.batches(data):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = F.cross_entropy(model(x), y)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                before = scaler.get_scale()
                scaler.update()
                notes["skipped"] += scaler.get_scale() < before
                tick()
    assert notes["skipped"] and session.step == 18 - notes["skipped"]
    return mp.fingerprint(model), notes, session.step


def two_optimizers(run, tick, workers=0):
    """The critic steps on every batch. The model gathers its gradients over three, and leaves some on the critic."""
    model, critic, noise = seeded(), nn.Linear(3, 1), torch.Generator().manual_seed(3)
    makers, critics = (torch.optim.Adam(each.parameters(), 0.01) for each in (model, critic))
    with session_of(run, model, critic=critic, makers=makers, critics=critics, noise=noise) as session:
        for x, _ in session.batches(loader(workers), max_steps=14):
            (critic(model(x).detach()) - critic(torch.randn(6, 3, generator=noise))).mean().backward()
            critics.step()
            critics.zero_grad()
            critic(model(x)).square().mean().backward()
            if session.step % 3 == 0:
                makers.step()
                makers.zero_grad()
            tick()
    return mp.fingerprint(model), mp.fingerprint(critic), session.step


def breaking(run, tick, workers=0):
    """Out of each epoch, and at last out of both loops."""
    model, data = seeded(), loader(workers)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with session_of(run, model, optimizer=optimizer) as session:
        for _ in session.epochs(100):
            for x, y in session.batches(data):
                update(model, optimizer, x, y)
                tick()
                if session.index == 3 or session.step == 11:
                    break
            if session.step == 11:
                break
    return mp.fingerprint(model), session.step


def phases(run, tick, workers=0):
    """A warm-up of the head, and then epochs of two loops each, in the second of which the body joins the optimizer."""
    model, ready = seeded(), list(zip(*(part.split(6) for part in points(18).tensors), strict=True))
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[4].parameters(), 0.01)
    with session_of(run, model, optimizer=optimizer) as session:
        for x, y in session.batches(ready, max_steps=5):
            update(model, optimizer, x, y)
            tick()
        optimizer.param_groups[0]["lr"] /= 2
        for epoch in session.epochs(3):
            if epoch == 1:
                optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
            for data in (ready, loader(workers)):
                for x, y in session.batches(data):
                    update(model, optimizer, x, y)
                    tick()
    return mp.fingerprint(model), session.step


def capped(run, tick, workers=0):
    """`max_steps` ends one loop inside an epoch, and the next at an epoch's end. Both change tensors in place."""
    model, data, center = seeded(), loader(workers), torch.zeros(8)
    optimizer, notes = torch.optim.Adam(model.parameters(), 0.01), {"center": center, "ends": 0}
    with session_of(run, model, optimizer=optimizer, notes=notes) as session:
        for epochs, most in ((session.epochs(9, max_steps=4), None), (session.epochs(9), 16)):
            for _ in epochs:
                notes["sum"] = total = torch.zeros(8)
                for x, y in session.batches(data, most):
                    update(model, optimizer, x - center.lerp_(x.mean(0), 0.1) + total.add_(x[0]) / 10, y)
                    tick()
                notes["ends"] += 1
                optimizer.param_groups[0]["lr"] *= 0.9
    return mp.fingerprint(model), center.tolist(), notes["ends"], session.step


def streamed(run, tick, workers=0):
    """A generator that draws on a generator of the loop's, and two loaders side by side."""
    model, chance = seeded(), torch.Generator().manual_seed(5)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def made():
        for _ in range(3):
            yield (x := torch.randn(6, 8, generator=chance) + torch.rand(())), x[:, :3].argmax(1)

    with session_of(run, model, optimizer=optimizer, chance=chance) as session:
        for _ in session.epochs(2):
            for x, y in session.batches(made()):
                update(model, optimizer, x, y)
                tick()
            for (x, y), (other, _) in session.batches(zip(loader(workers), loader(), strict=True)):
                update(model, optimizer, x + other / 10, y)
                tick()
    return mp.fingerprint(model), session.step


class ByChance(torch.utils.data.Sampler):
    """Batches of unequal sizes."""

    def __iter__(self):
        order = np.random.permutation(36).tolist()
        while len(order) > 7:
            yield [order.pop() for _ in range(random.randint(3, 7))]


def sampled(run, tick, workers=0):
    model, data = seeded(), DataLoader(Augmented(36), batch_sampler=ByChance(), num_workers=workers)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with session_of(run, model, optimizer=optimizer) as session:
        for _ in session.epochs(2):
            for x, y in session.batches(data):
                update(model, optimizer, x, y)
                tick()
    return mp.fingerprint(model), session.step


def schedule_free(run, tick, workers=0, every=2):
    import schedulefree

    model = seeded()
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), 0.05)
    optimizer.train()
    with session_of(run, model, every, optimizer=optimizer) as session:
        for x, y in session.batches(loader(workers), max_steps=9):
            update(model, optimizer, x, y)
            tick()
    optimizer.eval()
    return mp.fingerprint(model), session.step


def compiled(run, tick, workers=0, backend="aot_eager", handed="wrapper"):
    model, data = seeded(), loader(workers)
    fast, optimizer = torch.compile(model, backend=backend, fullgraph=True), torch.optim.Adam(model.parameters(), 0.01)
    with session_of(run, fast if handed == "wrapper" else model, optimizer=optimizer) as session:
        for _ in session.epochs(2):
            for x, y in session.batches(data):
                update(fast, optimizer, x, y)
                tick()
    return mp.fingerprint(model), session.step


def distributed(run, tick, workers=0):
    """For each rank of a job. Every update takes two batches, of which the first is not synchronised."""
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(seeded())
    torch.manual_seed(int(os.environ["RANK"]))
    sampler, notes = DistributedSampler(Augmented(36)), {"seen": []}
    data = DataLoader(Augmented(36), 3, sampler=sampler, num_workers=workers)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with session_of(run, model, optimizer=optimizer, notes=notes) as session:
        for epoch in session.epochs(3):
            sampler.set_epoch(epoch)
            for x, y in session.batches(data):
                with model.no_sync() if session.index % 2 == 0 else contextlib.nullcontext():
                    F.cross_entropy(model(x), y).backward()
                if session.index % 2:
                    optimizer.step()
                    optimizer.zero_grad()
                notes["seen"] += y.tolist()
                tick()
    torch.distributed.destroy_process_group()
    return mp.fingerprint(model.module), notes, session.step


def accelerated(run, tick, workers=0, precision="no"):
    """Four batches to an update. Accelerate closes the update that an epoch leaves open."""
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=4, mixed_precision=precision), seeded()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, data, scheduler = accelerator.prepare(model, optimizer, loader(workers), scheduler)
    with session_of(run, model, every=1, optimizer=optimizer, scheduler=scheduler) as session:
        for _ in session.epochs(3):
            for x, y in session.batches(data):
                with accelerator.accumulate(model):
                    accelerator.backward(F.cross_entropy(model(x), y))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                tick()
    assert session.step == 3 * -(-len(data) // 4)
    return mp.fingerprint(accelerator.unwrap_model(model)), session.step
