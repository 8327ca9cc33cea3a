"""The manual's alerting rules, as Prometheus evaluates them."""

import json
import subprocess

import pytest

from tests.docs.pages import ROOT, blocks
from tests.support.programs import require_program

FAILED = 'pgflowq_attempts_total{flow="f",step="s",outcome="failed",instance="a"}'
RETRIED = FAILED.replace("failed", "retried")
STEP = {"flow": "f", "step": "s"}
QUEUE = {"queue": "q"}
AGE, PAUSED, DEAD = (
    f'pgflowq_queue_{name}{{queue="q"}}'
    for name in ("oldest_age_seconds", "paused", "dead_letters")
)

# Each series has a sample a minute, where "0x20" is 21 zeros and "_" is none. Then come the
# labels that the alert has at certain minutes, or None where it must not fire.
CASES = {
    "first failure": ("TasksFailed", {FAILED: "0x20 1x20"}, {20: None, 22: STEP, 35: None}),
    "failure before the first scrape": (
        "TasksFailed",
        {FAILED: "_x20 1x20"},
        {19: None, 20: STEP, 29: STEP, 35: None},
    ),
    "later failure": ("TasksFailed", {FAILED: "3x20 4x20"}, {20: None, 22: STEP, 35: None}),
    "failure after a restart": ("TasksFailed", {FAILED: "1x20 0 0 1x9"}, {22: None, 24: STEP}),
    "no failure": ("TasksFailed", {FAILED: "0x20", RETRIED: "0+1x20"}, {1: None, 20: None}),
    "old message": (
        "QueueIsBehind",
        {AGE: "0+60x20", PAUSED: "0x10 1x10"},
        {5: None, 6: QUEUE, 15: None},
    ),
    "dead letter": ("DeadLetters", {DEAD: "0 0 1"}, {1: None, 2: QUEUE}),
    "outage": ("DatabaseUnreadable", {"pgflowq_up": "1 1 0"}, {1: None, 2: {}}),
}


@pytest.mark.parametrize("case", CASES)
def test_an_alert_fires_when_it_should(case, tmp_path):
    alert, series, expected = CASES[case]
    (rules,) = blocks(ROOT / "docs/how-to/monitor.md", "yaml")
    (tmp_path / "rules.yml").write_text(rules)
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "alert_rule_test": [
            {
                "eval_time": f"{minute}m",
                "alertname": alert,
                "exp_alerts": [] if labels is None else [{"exp_labels": labels}],
            }
            for minute, labels in expected.items()
        ],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": [test]}))
    command = [require_program("promtool"), "test", "rules", "test.yml"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
