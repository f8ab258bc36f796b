import json

from support.programs import foretype


def test_a_short_chaos_run(tiny):
    result = foretype("chaos", "--model", tiny, "--requests", 300, "--faults", 11, "--seed", 1)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert len(report["faults"]) == 11 and report["requests"]["exact"] > 200 and report["requests"]["cancelled"]
    assert "Traceback" not in result.stderr
