"""A user's mistake is exit 2 and one message, however the job was started."""

import os
import sys

import pytest
import torch

from hvdclip.cli.main import COMMANDS, main
from hvdclip.cli.train import read_config
from hvdclip.errors import UserError
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, elastic_horovodrun, horovodrun, run
from tests.runs import assert_same_run, records

LEAST = ["--model", "tiny", "--train-data", "x.csv", "--epochs", "1"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--train-data nowhere.csv", "nowhere.csv"),
        ("--csv-caption-key captoin", "captoin"),
        ("--model ViT-B32", "unknown model 'ViT-B32'.*ViT-B-32"),
        ("--model local-dir:nowhere", "open_clip_config.json"),
        ("--pretrained nothing", "no file, nor a tag"),
        ("--global-batch-size 500", "230 samples, fewer than one batch"),
        ("--global-batch-size 0", "at least 1"),
        ("--lr fast", "--lr is 'fast', but needs a number"),
        ("--epochs 2", "either --epochs or --steps"),
        ("--precision fp16", "one of fp32, amp"),
        ("--device gpu", "auto, cpu, cuda"),
        ("--bacth-size 4", "Did you mean --batch-size"),
        ("--dist-backend nccl", "open_clip's.*horovodrun"),
        ("--use-bnb-linear x", "unsupported"),
        ("--report-to mlflow", "tensorboard, wandb"),
        ("--best-metric acc1", "needs an evaluation"),
        ("--resume epoch_3.pt", "--pretrained"),
        ("--logs /dev/null/logs", "cannot write"),
    ],
)
def test_the_message_names_the_cause(training, tmp_path, flags, words):
    with pytest.raises(UserError, match=words):
        training.here(tmp_path / "run", *flags.split())


def test_starting_weights_are_loaded_but_never_unpickled(training, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    torch.save({"state_dict": Payload()}, tmp_path / "weights.pt")
    with pytest.raises(UserError, match="unpickles nothing"):
        training.here(tmp_path / "run", "--pretrained", tmp_path / "weights.pt")
    assert not (tmp_path / "unpickled").exists()
    trained = training.reference()
    tuned = training.here(tmp_path / "tuned", "--model", trained, "--stop-at-step", 1)
    assert records(tuned)[0]["loss"] < records(trained)[0]["loss"] - 1


def test_flags_and_yaml(tmp_path):
    file = tmp_path / "run.yaml"
    text = (
        "lr: 5e-4\r\nbatch-size: 8\r\nlock_image: yes\r\nname: 007\r\nsteps: 1e3\r\nsiglip: false"
    )
    file.write_bytes(text.encode("utf-16"))
    ignored = ["--horovod", "--local-loss", "--gather-with-grad"]
    config = read_config(["--batch-size", "4", "--config", str(file), *LEAST, *ignored])
    assert (config.optimizer.lr, config.batch.batch_size, config.run.name) == (5e-4, 4, "007")
    assert (config.towers.lock_image, config.loss.siglip) == (True, False)
    assert (config.schedule.epochs, config.schedule.steps) == (1, None)
    assert not read_config([*LEAST, "--no-lock-image", "--config", str(file)]).towers.lock_image
    for text, words in [
        ("lr: 1\nlr: 2", "line 2: lr appears twice"),
        ("siglip: maybe", "true or false"),
        ("lrr: 1", "Did you mean --lr"),
        ("lr: 1\n\twd: 2", "line 2"),
        ("- lr", "holds no settings"),
    ]:
        file.write_text(text)
        with pytest.raises(UserError, match=f"run.yaml.*{words}"):
            read_config([*LEAST, "--config", str(file)])


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_needs_no_heavy_library(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"hvdclip {command}" in capsys.readouterr().out.partition("Example")[2]
    output = run(sys.executable, "-X", "importtime", "-m", "hvdclip", command, "--nonsense", code=2)
    assert " torch\n" not in output and " numpy\n" not in output


@pytest.mark.parametrize("starter", ["gloo", "mpi", "elastic", "launcher"])
@pytest.mark.parametrize(
    ("flags", "words"),
    [("--train-data nowhere.csv", "nowhere.csv"), ("--global-batch-size 500", "than one batch")],
    ids=["before joining", "after joining"],
)
def test_a_job_says_it_once_and_ends(training, tmp_path, starter, flags, words):
    if starter == "launcher":
        start = [*HVDCLIP, "launch", "-np", 2, "--"]
    else:
        start = [
            *(elastic_horovodrun(2) if starter == "elastic" else horovodrun(2, starter)),
            *HVDCLIP,
        ]
    code = 2 if starter in ("mpi", "launcher") else 1
    output = run(*start, *training.words(tmp_path / "run", *flags.split()), code=code, timeout=90)
    assert output.count("hvdclip: ") == 1 and words in output
    assert "/hvdclip/" not in output, "a traceback of ours"


def test_an_uncaught_error_aborts_all_mpi_ranks(training, tmp_path):
    faults = Faults(tmp_path / "faults", fault("encode", "raise", rank=1, step=2))
    words = training.words(tmp_path / "run")
    # Open MPI sometimes loses its own notice of an abort, but the rank prints this stack itself.
    env = faults.env | {"OMPI_MCA_opal_abort_print_stack": 1}
    output = run(*horovodrun(2, "mpi"), *HVDCLIP, *words, env=env, code=1, timeout=90)
    assert "a planned fault" in output and "ompi_mpi_abort" in output


def test_without_horovod_one_process_trains_and_several_refuse(training, tmp_path):
    program = "import sys; sys.modules['horovod'] = None; from hvdclip.cli.main import run; run()"
    command = [sys.executable, "-c", program, *training.words(tmp_path / "run")]
    for variable in ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE"):
        assert "install-horovod" in run(*command, env={variable: 2}, code=2)
    assert "horovodrun" in run(*HVDCLIP, *command[3:], env={"WORLD_SIZE": 2}, code=2)
    run(*command)
    assert_same_run(tmp_path / "run", training.reference())
