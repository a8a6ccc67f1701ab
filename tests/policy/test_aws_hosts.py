"""Which hosts are AWS's own. Only parsed: nothing is dialled."""

from fumehood import Policy
from fumehood.policy.protocols.aws.hosts import Place, places_of


def test_hosts_come_from_rule_sets_and_may_serve_several_services():
    assert Place("bedrock-runtime", "us-east-1") in places_of("bedrock-runtime.us-east-1.amazonaws.com")
    assert places_of("dsql.eu-west-1.api.aws") == {Place("dsql", "eu-west-1")}
    assert places_of("sync-states.eu-west-1.amazonaws.com") == {Place("states", "eu-west-1")}
    assert places_of("123456789012.s3-control.us-east-1.amazonaws.com")
    assert {place.bucket for place in places_of("data.s3.amazonaws.com")} == {"data"}
    for host in (
        "dsql.xx-none-1.api.aws",
        "mine.dsql.us-east-1.api.aws",
        "a.s3-control.us-east-1.amazonaws.com",
    ):
        assert not places_of(host)


def test_an_http_service_may_keep_a_host_that_only_a_rule_set_names():
    services = {"aws": {"protocol": "aws"}, "web": {"url": "https://s3vectors.us-east-1.api.aws"}}
    assert len(Policy.from_dict({"services": services}).services) == 2
