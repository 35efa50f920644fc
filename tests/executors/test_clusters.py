"""Real Ray nodes that share no network, temporary directory or working directory."""

import json

import pytest
import safetensors.torch
from clusters import Network, can_create_namespaces
from support import COUNTER_TASK, check_counter_sweep, read_events, start_cli, wait_for_exit, wait_until, write_task

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not can_create_namespaces(), reason="needs root, unshare, nsenter and ip for namespaces"),
]

DATA_BYTES = 30_000_000
TASK = "import numpy\nfrom helpers.pace import SECONDS\n" + COUNTER_TASK.replace(
    "epochs=9", f"epochs=9, data=lambda: numpy.random.randint(0, 256, {DATA_BYTES}, numpy.uint8)"
).replace(
    "    pass\n",
    f"    assert len(trial.data) == {DATA_BYTES} and 'WANDB_API_KEY' not in os.environ\n"
    "    assert not os.path.exists('.env') and not os.path.exists('unrelated.py')\n"
    "    time.sleep(SECONDS)\n",
)


def get_used_hosts(sweep_directory):
    return {job["worker"].split()[1] for job in read_events(sweep_directory, "leg")}


def test_sweeps_share_a_cluster_whose_nodes_join_and_leave(tmp_path):
    write_task(tmp_path, TASK)
    for name, content in (("helpers/pace.py", "SECONDS = 0.25"), (".env", "SECRET=1"), ("unrelated.py", "")):
        write_task(tmp_path, content, name)
    with Network(tmp_path) as network:
        head, first = network.add_node(cpu_count=0), network.add_node(cpu_count=2)

        def start_sweep(*arguments):
            env = network.env | {"WANDB_API_KEY": "k" * 40}
            return start_cli(
                *arguments,
                "--address",
                network.address,
                "--wandb",
                "off",
                "--json",
                env=env,
                prefix=head.get_command_prefix(tmp_path),
            )

        def check_sweep(process, trials):
            summary = json.loads((result := wait_for_exit(process)).stdout)
            check_counter_sweep(summary, trials)
            assert not any(trial["error"] for trial in summary["trials"])
            return result

        # One sweep takes the whole cluster, gains a node, and loses its first.
        uncapped = start_sweep("task.py", "--trials", 70, "--out", "uncapped")
        wait_until(lambda: len({job["worker"] for job in read_events(tmp_path / "uncapped", "leg")}) == 2)
        assert DATA_BYTES < first.count_received_bytes() < 1.5 * DATA_BYTES
        second = network.add_node(cpu_count=2)
        wait_until(lambda: "10.77.0.3" in get_used_hosts(tmp_path / "uncapped"))
        first.power_off()
        check_sweep(uncapped, 70)
        assert "lost" in [event["outcome"] for event in read_events(tmp_path / "uncapped", "progress")]
        assert second.run_script(f"ls {network.temp_directory}").count("lsw-") == 0  # its copy of the data is gone

        # Two capped sweeps run at once, and a third reports what it waits for.
        capped = [start_sweep("task.py", "--trials", 500, "--cpus", 1, "--out", name) for name in "ab"]
        wait_until(lambda: all(read_events(tmp_path / name, "progress") for name in "ab"))
        third = start_sweep("task.py", "--trials", 2, "--out", "third")
        wait_until(lambda: any(event["notice"] for event in read_events(tmp_path / "third", "workers")))
        (tmp_path / "a/stop-requested").touch()
        wait_for_exit(capped[0], status=130)
        assert "Waiting for the cluster to have 1 CPU free" in check_sweep(third, 2).stderr

        head.run_script(
            "for pid in /proc/[0-9]*; do if grep -qx gcs_server $pid/comm; then kill -9 ${pid#/proc/}; fi; done"
        )
        result = wait_for_exit(capped[1], status=1, timeout=90)
        assert "sweep resume b" in result.stderr and "Traceback" not in result.stderr


def test_a_node_with_another_version_is_named(tmp_path, tmp_path_factory, counter_task):
    other = tmp_path_factory.mktemp("other")
    write_task(other, "Metadata-Version: 2.1\nName: labsweep\nVersion: 99.0\n", "labsweep-99.0.dist-info/METADATA")
    with Network(tmp_path) as network:
        head = network.add_node(cpu_count=1, env={"PYTHONPATH": str(other)})
        process = start_cli(
            counter_task, "--address", network.address, env=network.env, prefix=head.get_command_prefix(tmp_path)
        )
        assert "has labsweep 99.0" in wait_for_exit(process, status=2).stderr


def test_checkpoints_and_weights_cross_between_machines_in_chunks(tmp_path):
    source = """
        import os, torch, sweeps

        @sweeps.task(space={"x": sweeps.Float(0, 1)}, metric="loss", goal="minimize", epochs=3, reuse_process=True)
        def train(trial):
            model = torch.nn.ParameterList([torch.zeros(3_000_000)])
            for epoch in trial.epochs(model=model):
                model[0].data += 1
                trial.report(loss=trial.params["x"] - model[0].mean())
    """
    write_task(tmp_path, source)
    with Network(tmp_path) as network:
        head, _ = network.add_node(cpu_count=0), network.add_node(cpu_count=1)
        options = ("--trials", 3, "--out", "out", "--address", network.address, "--wandb", "off", "--json")
        best = json.loads(
            wait_for_exit(
                start_cli("task.py", *options, env=network.env, prefix=head.get_command_prefix(tmp_path))
            ).stdout
        )["best"]
    assert best["value"] == pytest.approx(best["params"]["x"] - 3)
    assert [job["start"] for job in read_events(tmp_path / "out", "leg") if job["trial"] == best["trial"]] == [0, 1]
    assert safetensors.torch.load_file("out/best/model.safetensors")["0"].unique().tolist() == [3]


def test_a_program_runs_on_a_node_that_gets_only_its_source_and_sends_back_its_files(tmp_path):
    script = """
        import os, sys
        from parts.offset import OFFSET
        assert not any(map(os.path.exists, (".env", "data/rows.csv"))) and open("conf/base.yaml").read() == "a: 1"
        open("model.txt", "w").write(sys.argv[1])
        print("loss", OFFSET + float(sys.argv[1].partition("=")[2]))
    """
    file = "{program: train.py, metric: {pattern: 'loss (.*)'}, parameters: {x: {values: [3, 1, 2]}}}"
    files = {"train.py": script, "sweep.yaml": file, "parts/offset.py": "OFFSET = 10", "conf/base.yaml": "a: 1"}
    for name, text in (files | {".env": "", "data/rows.csv": ""}).items():
        write_task(tmp_path, text, name)
    with Network(tmp_path) as network:
        head, _ = network.add_node(cpu_count=0), network.add_node(cpu_count=1)
        options = ("--out", "out", "--address", network.address, "--wandb", "off", "--json")
        result = wait_for_exit(
            start_cli("sweep.yaml", *options, env=network.env, prefix=head.get_command_prefix(tmp_path))
        )
    assert json.loads(result.stdout)["best"]["value"] == 11
    assert (tmp_path / "out/best/files/model.txt").read_text() == "--x=1"
