"""A sampled stack gets the right phase."""

from pathlib import Path

import pytest

from outpace.tools.profile.classify import Classifier, ThreadContext
from outpace.tools.profile.samples import ThreadRecord, ThreadState
from outpace.tools.profile.stacks import Location, is_user_code
from outpace_worker.profiler.counters import SCRIPT

# Each comment gives the expected phase, and then the kind of call that is sampled on that line.
LOOP = """\
for iteration in range(9):
    for step in range(9):
        obs = torch.tensor(obs)  # inference
        with torch.no_grad():
            logits = net(obs)  # inference forward
            action = logits + noise  # inference
            tidy()  # other helper
        obs = env.step(action)  # step
        total += count(obs)  # other
        rewards = torch.tensor(total)  # other
    with torch.no_grad():
        last = net(obs)  # learning forward
        advantages = rewards - values  # learning
    for epoch in range(4):
        loss = net(batch)  # learning forward
        loss.backward()  # learning gradient
        print(loss)  # other
    weights = net.state_dict()  # learning sync
    history += totals  # other
"""


def test_the_parts_of_a_hand_written_loop_are_found_from_the_calls_that_it_makes():
    file = str(Path("loop.py").absolute())
    Path(file).write_text(LOOP)
    torch_module = "torch.nn.modules.module", "/site-packages/module.py"
    callees = {
        "forward": Location(*torch_module, "_call_impl", 1),
        "sync": Location(*torch_module, "state_dict", 1),
        "helper": Location("__main__", file, "tidy", 99),
    }
    record, expected = ThreadRecord("1-1", 1), {}
    for number, line in enumerate(LOOP.splitlines(), 1):
        stack = (Location("__main__", file, "<module>", number),)
        words = line.partition("#")[2].split()
        if "gradient" in words:
            record.gradients[stack] = 1, 1
        if words == ["step"]:
            record.step_stacks.add(stack)
        elif words:
            called = [callees[word] for word in words if word in callees]
            expected[ThreadState(SCRIPT, (*stack, *called))] = words[0]
    classifier = Classifier(record, list(expected), ThreadContext(frozenset({"torch"})))
    assert {state: classifier.classify(state).phase for state in expected} == expected


@pytest.mark.parametrize(("imported", "phase"), [({"carla"}, "env"), (set(), "other")])
def test_a_wait_on_a_queue_is_the_envs_time_if_its_sensors_use_queues(imported, phase):
    main = Location("__main__", "train.py", "main", 7)
    state = ThreadState(SCRIPT, (main, Location("queue", "/usr/lib/python3.9/queue.py", "get", 1)))
    classifier = Classifier(ThreadRecord("1-1", 1), [state], ThreadContext(frozenset(imported)))
    assert classifier.classify(state).phase == phase


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("/usr/lib/python3.9/random.py", False),
        ("/usr/lib64/python3.9/random.py", False),
        ("/usr/lib64/python3.9/site-packages/other.py", False),
        (r"C:\Python311\Lib\random.py", False),
        ("/home/me/Lib/env.py", True),
        ("/home/me/lib/env.py", True),
    ],
)
def test_a_files_path_shows_whether_it_is_the_users_code(file, expected):
    assert is_user_code("module", file) == expected
