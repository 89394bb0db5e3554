"""The cores and memory that a process may use."""

from outpace.utils import machine


def test_a_containers_limits_apply(monkeypatch, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "membership").write_text("0::/job/task\n")
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "job/cpu.max").write_text("150000 100000\n")
    (tmp_path / "job/memory.max").write_text(f"{3 * 10**9}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    assert machine.usable_cores() == 1
    assert 0 < machine.free_memory() < 3 * 10**9
