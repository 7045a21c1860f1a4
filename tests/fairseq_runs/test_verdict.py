"""`check` on real jobs: accepted findings, what is left open, JSON, and a clean start."""

import json
import subprocess
import sys

import pytest

from tests.fairseq_runs.test_check import check, found
from tests.support import runs, zoo

# Like translation_moe, it calls the encoder and the decoder, and never the model. And it prints.
IN_PARTS = """
import atexit, os
from fairseq.criterions import register_criterion
from fairseq.criterions.cross_entropy import CrossEntropyCriterion

print("imported"), os.write(1, b"from C\\n"), atexit.register(print, "bye")


@register_criterion("in_parts")
class InParts(CrossEntropyCriterion):
    def forward(self, model, sample, reduce=True):
        given = sample["net_input"]
        encoded = model.encoder(given["src_tokens"], given["src_lengths"])
        cut = [x if x is None else x.detach() for x in encoded]  # graphlog: ignore[no gradient]
        output = model.decoder(given["prev_output_tokens"], cut)
        loss, size = self.compute_loss(model, output, sample)[0], sample["ntokens"]
        return loss, size, {"loss": loss.data, "ntokens": size, "sample_size": size}
"""


@pytest.mark.every_fairseq
def test_an_unused_pooler_is_accepted_by_its_own_name(fairseq):
    ours = ["--ignore", "No", "gradient:encoder.masked_lm_pooler", "--ignore=scale"]
    run = check(fairseq, "xlm", before=[*ours, "fairseq-train"]).succeeded()
    assert dict(found(run, "info"))["no gradient"].startswith("accepted by --ignore no-gradient:")
    assert run.log.endswith(
        "\n--ignore scale matched no finding.\n"
        "No warnings, 1 accepted. 1 check left open: future leak.\n"
    )


def test_options_after_the_command_are_fairseqs(fairseq):
    smoothed = ["--criterion", "label_smoothed_cross_entropy"]
    check(fairseq, "lstm", *smoothed, "--ignore-prefix-size", "1").succeeded()
    run = check(fairseq, "lstm", "--ignore", "no-gradient")
    assert run.status == 2
    assert "if --ignore is meant for check, put it ahead of the command" in run.log


def test_stdout_holds_only_the_json(fairseq, tmp_path):
    (package := tmp_path / "in_parts").mkdir()
    (package / "__init__.py").write_text(IN_PARTS)
    given = [*zoo.arguments("lstm", fairseq.data), "--user-dir", package, "--criterion", "in_parts"]
    done = subprocess.run(
        [sys.executable, "-m", "fairseq_graphlog", "check", "--format", "json", *given],
        cwd=runs.CHECKOUT,
        env=runs.ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["status"], report["error"], report["unused_ignores"]) == (0, None, [])
    (finding,) = report["findings"]
    assert (finding["kind"], finding["level"], finding["accepted"]) == ("no gradient", "info", True)
    assert [x["what"] for x in report["coverage"] if x["open"]] == ["the criterion's own calls"]
    assert "optimizer" in [each["what"] for each in report["coverage"] if each["checked"]]
    assert report["start"].startswith("Started afresh")


def test_spare_weights_are_reported_only_if_the_job_would_fail_on_them(fairseq):
    logged = fairseq.logged("transformer")
    if "in_proj_weight" not in "".join(logged.graph.nodes):
        pytest.skip("this fairseq's encoder has no spare weights")
    assert not [each for each in logged.messages("INFO") if "in_proj_weight" in each]
    many = ["--distributed-world-size", "2"]
    run = check(fairseq, "transformer", *many)
    assert run.status == 1
    assert "in_proj_weight" in dict(found(run))["not run"]
    for remedy in (["--find-unused-parameters"], ["--ddp-backend", "legacy_ddp"]):
        assert "in_proj_weight" not in check(fairseq, "transformer", *many, *remedy).succeeded().log
