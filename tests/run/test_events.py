"""The charts that TensorBoard shows."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import outpace
from envs import Counter
from helpers import metrics
from outpace.run import events
from outpace.training import run_writer


def charted(folder, tag):
    loaded = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    return [(event.step, event.tensor_proto.float_val[0]) for event in loaded.Tensors(tag)]


def test_updates_are_thinned_to_one_a_second_and_evaluations_are_all_kept(monkeypatch):
    writer = events.EventsWriter()
    for steps in range(10):
        monkeypatch.setattr(events, "time", SimpleNamespace(time=lambda steps=steps: steps / 4))
        writer.add_update({"steps": steps, "entropy": steps / 2, "mean_return": None})
        writer.add_evaluation({"steps": steps, "eval/mean_return": 1})
    writer.flush(Path.cwd())
    writer.close()
    assert charted(".", "entropy") == [(0, 0), (4, 2), (8, 4), (9, 4.5)]
    assert len(charted(".", "eval/mean_return")) == 10


def test_charts_follow_a_moved_run_and_continue_after_a_resume(train, monkeypatch):
    def move(update):
        if update.steps == 200:
            os.rename("run", "moved")

    monkeypatch.setattr(run_writer, "_FIRST_EVENTS_SECONDS", 0)
    settings = {"envs": 2, "rollout_steps": 100, "checkpoint_every": 100}
    run = train(Counter, steps=300, out="run", callback=move, **settings)
    outpace.resume(run, steps=400, callback=lambda update: None, quiet=True)
    rows = [(int(row["steps"]), pytest.approx(float(row["entropy"]))) for row in metrics(run)]
    assert sorted(charted(run.path, "entropy")) == rows
    assert not Path("run").exists()


def test_writing_events_imports_neither_pytorch_nor_tensorflow():
    for name in ("torch", "tensorflow"):
        Path(f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    script = (
        "from pathlib import Path; from outpace.run.events import EventsWriter\n"
        "writer = EventsWriter(); writer.add_update({'steps': 1, 'entropy': 1})\n"
        "writer.flush(Path.cwd()); writer.close()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
