"""`train DIR` writes PaddleDetection's files for 12 epochs with `snapshot_epoch: 5`. `score PATH` reads one."""

import json
import sys

import paddle

verb, path = sys.argv[1:]
if verb == "train":
    model = paddle.nn.Linear(50, 50, weight_attr=paddle.nn.initializer.Constant(0.0))
    schedule = paddle.optimizer.lr.PiecewiseDecay([1000], [1.0, 1.0])
    optimizer = paddle.optimizer.Momentum(schedule, 0.0, parameters=model.parameters())
    for epoch in range(12):
        (-model.weight.sum()).backward()  # Each epoch adds 1.
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        schedule.step()
        for name in {4: ["4", "best_model"], 9: ["9"], 11: ["model_final"]}.get(epoch, ()):
            paddle.save(model.state_dict(), f"{path}/{name}.pdparams")
            paddle.save(model.state_dict(), f"{path}/{name}.pdema")
            paddle.save({**optimizer.state_dict(), "last_epoch": epoch + 1}, f"{path}/{name}.pdopt")
else:
    print(json.dumps({"updates": float(paddle.load(path)["weight"].mean())}))
