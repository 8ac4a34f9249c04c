"""The short form of `scripts/soak.py`."""

from conftest import BINARY

from soak import soak


def test_agents_on_all_apis_keep_their_cache_and_get_their_solo_replies():
    findings = soak(BINARY, agents=9, count=10, seconds=600)
    print(*findings, sep="\n")
    assert len(findings) > 1 and all(findings.values()), findings
