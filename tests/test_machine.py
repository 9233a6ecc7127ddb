import pytest

from deepfool_cli import machine

pytestmark = pytest.mark.threads

GIB = 1 << 30


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": GIB}),
        ("0::/slurm/job_7/step_0", {"slurm/job_7/memory.max": GIB, "slurm/job_7/step_0/memory.max": "max"}),
        ("4:cpu,cpuacct:/x\n3:memory:/slurm/job_7", {"memory/slurm/job_7/memory.limit_in_bytes": GIB}),
        ("3:memory:/docker/unseen", {"memory/memory.limit_in_bytes": GIB}),
    ],
)
def test_memory_keeps_to_a_cgroups_limit(membership, limits, tmp_path, monkeypatch):
    for name, content in (limits | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    assert machine.memory() == GIB


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK"])
def test_a_variable_lowers_the_cores_but_an_inherited_world_size_does_not(name, monkeypatch):
    usual = machine.cores()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "64")
    assert machine.cores() == usual
    monkeypatch.setenv(name, "1")
    assert machine.cores() == 1
