"""boto3 in a sandbox, against moto with its signature checks on. Tests look at what moto ends up with."""

import gzip
import json
import os
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import boto3
import pytest
from gateways import gateway_for

import fumehood
from fumehood.policy.protocols.aws import AwsSettings, models
from fumehood.policy.protocols.aws import hosts as aws_hosts

pytestmark = pytest.mark.usefixtures("own_python")
PRELUDE = """
import boto3, botocore.exceptions, io, json, os
def attempt(call, **params):
    try:
        call(**params)
        print("ok")
    except botocore.exceptions.ClientError as error:
        assert error.response["ResponseMetadata"]["RetryAttempts"] == 0
        print(error.response["Error"]["Code"], error.response["Error"]["Message"])
"""
EVERYTHING = json.dumps(
    {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]}
)


@pytest.fixture(scope="module")
def moto():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    env = {"AWS_EC2_METADATA_DISABLED": "true", "INITIAL_NO_AUTH_ACTION_COUNT": "3"}
    env |= {"MOTO_EC2_LOAD_DEFAULT_AMIS": "false"}
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            iam = boto3.Session("none", "none", region_name="us-east-1").client("iam", endpoint_url=url)
            iam.create_user(UserName="owner")
            iam.put_user_policy(UserName="owner", PolicyName="all", PolicyDocument=EVERYTHING)
            key = iam.create_access_key(UserName="owner")["AccessKey"]
            session = boto3.Session(key["AccessKeyId"], key["SecretAccessKey"])

            def client(name, region="us-east-1"):
                return session.client(name, region, endpoint_url=url)

            yield SimpleNamespace(
                url=url, id=key["AccessKeyId"], secret=key["SecretAccessKey"], client=client
            )
        finally:
            server.kill()


@pytest.fixture(autouse=True)
def fake_keys(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws-credentials"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "FAKEKEYID0123456789A")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "fake/secret+7Qm2xVb9Lr4TzKp8Wc3Ns6Hd")


def allow(action, resource="aws/**", **more):
    return {"effect": "allow", "action": action, "resource": resource, **more}


def run(workspace, script, rules, service, network=None, **sections):
    rules = [{"name": f"rule-{number}", **rule} for number, rule in enumerate(rules)]
    document = {"network": {"mode": "proxy", **(network or {})}, "rules": rules, **sections}
    policy = fumehood.Policy.from_dict(document | {"services": {"aws": {"protocol": "aws", **service}}})
    with fumehood.Sandbox(policy, workspace=workspace) as box:
        result = box.run(["python", "-c", PRELUDE + script])
    assert result.exit_code == 0, (result.stdout, result.stderr, result.denials)
    return result.stdout.splitlines()


@pytest.fixture
def agent(moto, workspace, monkeypatch, fake_keys):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", moto.id)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", moto.secret)
    return lambda script, *rules, **more: run(workspace, script, rules, {"url": moto.url}, **more)


def codes(lines):
    return [line.split()[0] for line in lines]


def bucket(moto, name, *keys):
    s3 = moto.client("s3")
    s3.create_bucket(Bucket=name)
    for key in keys:
        s3.put_object(Bucket=name, Key=key, Body=key.encode())
    return lambda: sorted(each["Key"] for each in s3.list_objects_v2(Bucket=name).get("Contents", []))


def test_moto_refuses_a_wrong_signature(moto, agent, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "fake-and-wrong")
    lines = agent("attempt(boto3.client('sts').get_caller_identity)", allow("aws:*"))
    assert codes(lines) == ["SignatureDoesNotMatch"]


def test_one_prefix_can_be_read_but_not_written(moto, agent):
    keys = bucket(moto, "data", "reports/a", "private/b")
    script = """
s3 = boto3.client("s3")
print(s3.get_object(Bucket="data", Key="reports/a")["Body"].read().decode())
attempt(s3.list_objects_v2, Bucket="data", Prefix="reports/")
attempt(s3.list_objects_v2, Bucket="data")
attempt(s3.get_object, Bucket="data", Key="private/b")
attempt(s3.put_object, Bucket="data", Key="reports/new", Body=bytes(3_000_000))
attempt(s3.delete_object, Bucket="data", Key="reports/a")
print(json.dumps(dict(os.environ)))
"""
    *lines, inside = agent(
        script, allow(["aws:s3:GetObject", "aws:s3:ListObjectsV2"], "aws/*/data/reports/**")
    )
    assert codes(lines) == ["reports/a", "ok", *["AccessDenied"] * 4]
    assert "Fumehood: " in lines[-1]
    assert keys() == ["private/b", "reports/a"]
    assert moto.id not in inside and moto.secret not in inside


def test_a_copy_reads_its_source_and_a_batch_deletes_each_key(moto, agent):
    keys = bucket(moto, "work", "mine/a", "mine/b", "theirs/c")
    script = """
s3 = boto3.client("s3")
attempt(s3.copy_object, Bucket="work", Key="mine/copy", CopySource="work/mine/a")
attempt(s3.copy_object, Bucket="work", Key="mine/taken", CopySource="work/theirs/c")
upload = s3.create_multipart_upload(Bucket="work", Key="mine/parts")["UploadId"]
for source in "work/mine/a", "work/theirs/c":
    attempt(s3.upload_part_copy, Bucket="work", Key="mine/parts", UploadId=upload,
        PartNumber=1, CopySource=source)
attempt(s3.delete_objects, Bucket="work", Delete={"Objects": [{"Key": "mine/a"}, {"Key": "theirs/c"}]})
attempt(s3.delete_objects, Bucket="work", Delete={"Objects": [{"Key": "mine/b"}]})
"""
    lines = agent(script, allow("aws:s3:*", "aws/*/work/mine/**"))
    assert codes(lines) == ["ok", "AccessDenied", "ok", "AccessDenied", "AccessDenied", "ok"]
    assert keys() == ["mine/a", "mine/copy", "theirs/c"]


def test_large_uploads_and_compressed_objects_go_through(moto, agent):
    bucket(moto, "large")
    script = """
import gzip
s3, data = boto3.client("s3"), bytes(range(256)) * 40_000
s3.upload_fileobj(io.BytesIO(data), "large", "parts")
s3.put_object(Bucket="large", Key="whole", Body=data)
s3.put_object(Bucket="large", Key="zipped", Body=gzip.compress(b"text"), ContentEncoding="gzip")
print(s3.get_object(Bucket="large", Key="parts")["Body"].read() == data)
s3.download_fileobj("large", "zipped", zipped := io.BytesIO())
print(gzip.decompress(zipped.getvalue()))
"""
    assert agent(script, allow("aws:s3:*")) == ["True", "b'text'"]
    s3 = moto.client("s3")
    assert s3.head_object(Bucket="large", Key="parts")["ETag"].endswith('-2"')
    assert s3.get_object(Bucket="large", Key="whole")["Body"].read() == bytes(range(256)) * 40_000
    assert gzip.decompress(s3.get_object(Bucket="large", Key="zipped")["Body"].read()) == b"text"


def test_two_small_instances_start_but_no_third_no_gpu_and_none_elsewhere(moto, agent):
    script = """
for region, kind, count in [("us-east-1", "p4d.24xlarge", 1), ("eu-west-1", "t3.micro", 1),
        ("us-east-1", "t3.micro", 100), *[("us-east-1", "t3.micro", 1)] * 3]:
    ec2 = boto3.client("ec2", region)
    attempt(ec2.run_instances, ImageId="ami-12345678", InstanceType=kind, MinCount=1, MaxCount=count)
"""
    rule = allow("aws:ec2:RunInstances", "aws/us-east-1", when={"params.InstanceType": "t3.*"})
    budget = {"name": "instances", "action": "aws:ec2:RunInstances", "sum": "params.MaxCount", "max": 2}
    no = "UnauthorizedOperation"
    assert codes(agent(script, rule, budgets=[budget])) == [no, no, no, "ok", "ok", no]
    for region, kinds in ("us-east-1", ["t3.micro"] * 2), ("eu-west-1", []):
        found = moto.client("ec2", region).describe_instances()["Reservations"]
        assert [each["InstanceType"] for group in found for each in group["Instances"]] == kinds


def test_each_protocol_is_signed_and_denied_in_its_own_words(moto, agent):
    script = """
sqs, sns, backup, route53 = map(boto3.client, ["sqs", "sns", "backup", "route53"])
for name in "good", "bad":
    attempt(sqs.create_queue, QueueName=name)
    attempt(sns.create_topic, Name=name)
    attempt(backup.create_backup_vault, BackupVaultName=name)
    attempt(route53.create_hosted_zone, Name=name + ".test", CallerReference=name)
"""
    lines = agent(
        script,
        allow("aws:sqs:CreateQueue", when={"params.QueueName": "good"}),
        allow(["aws:sns:*", "aws:route53:*"], when={"params.Name": "good*"}),
        allow("aws:backup:*", when={"params.BackupVaultName": "good"}),
    )
    assert codes(lines) == ["ok"] * 4 + ["AccessDeniedException", "AccessDenied"] * 2
    assert all("Fumehood: " in line for line in lines[4:])
    assert [url.rpartition("/")[2] for url in moto.client("sqs").list_queues()["QueueUrls"]] == ["good"]


def test_minting_credentials_needs_its_own_rule_and_real_keys_are_scrubbed(moto, agent):
    script = """
iam = boto3.client("iam")
attempt(iam.create_access_key, UserName="owner")
attempt(boto3.client("sts").get_session_token)
print(*[key["AccessKeyId"] for key in iam.list_access_keys(UserName="owner")["AccessKeyMetadata"]])
"""
    lines = agent(script, allow("aws:*"), allow("aws:sts:GetSessionToken"))
    assert "hands out credentials" in lines[0]
    assert lines[1:] == ["ok", "*" * len(moto.id)]
    assert len(moto.client("iam").list_access_keys(UserName="owner")["AccessKeyMetadata"]) == 1


def test_denied_uploads_and_instances_cannot_be_had_another_way(moto, agent):
    keys = bucket(moto, "ways")
    script = """
s3, ec2 = boto3.client("s3"), boto3.client("ec2", "eu-west-3")
for key in "open/a", "shut/a":
    attempt(s3.create_multipart_upload, Bucket="ways", Key=key)
for kind in "t3.micro", "p4d.24xlarge":
    attempt(ec2.request_spot_instances, LaunchSpecification={"ImageId": "ami-12345678", "InstanceType": kind})
attempt(ec2.create_key_pair, KeyName="mine")
"""
    lines = agent(
        script,
        allow("aws:*"),
        allow("aws:s3:PutObject", "aws/*/ways/shut/**", effect="deny"),
        allow("aws:ec2:RunInstances", effect="deny", when={"params.InstanceType": "p*"}),
    )
    assert codes(lines) == ["ok", "AccessDenied", "ok", *["UnauthorizedOperation"] * 2]
    uploads = moto.client("s3").list_multipart_uploads(Bucket="ways")["Uploads"]
    assert [each["Key"] for each in uploads] == ["open/a"] and not keys()
    ec2 = moto.client("ec2", "eu-west-3")
    spot = ec2.describe_spot_instance_requests()["SpotInstanceRequests"]
    assert [each["LaunchSpecification"]["InstanceType"] for each in spot] == ["t3.micro"]
    assert not ec2.describe_key_pairs()["KeyPairs"]


def test_shared_hosts_shared_requests_and_hosts_from_rule_sets_are_decided(workspace):
    """No rule allows anything, so nothing is dialled; the names are pinned to loopback all the same."""
    hosts = [f"{name}.us-east-1.amazonaws.com" for name in ("bedrock-runtime", "lambda", "sync-states")]
    hosts += ["dsql.us-east-1.api.aws", "123456789012.s3-control.us-east-1.amazonaws.com"]
    script = """
attempt(boto3.client("bedrock-runtime").converse, modelId="m", messages=[])
attempt(boto3.client("lambda").list_tags, Resource="arn:aws:lambda:us-east-1:123456789012:function:f")
attempt(boto3.client("stepfunctions").start_sync_execution, stateMachineArn="arn")
attempt(boto3.client("dsql").list_clusters)
attempt(boto3.client("s3control").list_jobs, AccountId="123456789012")
"""
    lines = run(
        workspace, script, [], {"region": "us-east-1"}, {"resolve": dict.fromkeys(hosts, "127.0.0.1")}
    )
    calls = "bedrock-runtime:Converse lambda:ListTags stepfunctions:StartSyncExecution dsql:ListClusters"
    for call, line in zip([*calls.split(), "s3control:ListJobs"], lines, strict=True):
        assert f"no rule allows aws:{call} aws/us-east-1" in line


@pytest.mark.parametrize("order", [list, reversed])
def test_an_http_service_cannot_share_a_host_that_aws_decides(order):
    """Only parsed: nothing is dialled."""

    def policy(host, **aws):
        services = [("aws", {"protocol": "aws", **aws}), ("web", {"url": f"https://{host}.amazonaws.com"})]
        return fumehood.Policy.from_dict({"network": {"mode": "proxy"}, "services": dict(order(services))})

    with pytest.raises(fumehood.PolicyError, match=r"services\.web: services\.aws already decides"):
        policy("data.s3")
    assert len(policy("a1.execute-api.us-east-1").services) == 2
    assert len(policy("data.s3", url="https://aws.test").services) == 2


def test_keys_come_from_a_profile(moto, workspace, tmp_path):
    text = f"[work]\naws_access_key_id = {moto.id}\naws_secret_access_key = {moto.secret}\n"
    (tmp_path / "aws-credentials").write_text(text)
    script, rules = "attempt(boto3.client('sts').get_caller_identity)", [allow("aws:*")]
    assert run(workspace, script, rules, {"url": moto.url, "secret": {"aws_profile": "work"}}) == ["ok"]
    with pytest.raises(fumehood.SetupError, match="AWS profile"):
        run(workspace, script, rules, {"url": moto.url, "secret": {"aws_profile": "absent"}})


def test_streamed_uploads_and_literal_keys_arrive_as_sent_and_presigned_ones_never(serve, ca, workspace):
    server = serve(routes={"*": lambda request: (200, [], b"")})
    script = """
import urllib.request, urllib.error
s3 = boto3.client("s3")
attempt(s3.put_object, Bucket="data", Key="in/../a//b +%", Body=io.BytesIO(bytes(10_000_000)))
form = s3.generate_presigned_post("data", "in/a")
for request in [s3.generate_presigned_url("get_object", {"Bucket": "data", "Key": "in/a"}),
        urllib.request.Request(form["url"], b"--x--", {"Content-Type": "multipart/form-data; boundary=x"})]:
    try:
        urllib.request.urlopen(request)
    except urllib.error.HTTPError as error:
        print(error.read())
"""
    network = {"ca_file": str(ca.file), "resolve": {server.host: server.address}}
    lines = run(workspace, script, [allow("aws:s3:*", "aws/*/data/in/**")], {"url": server.url}, network)
    assert lines[0] == "ok" and "presigned" in lines[1] and "browser" in lines[2]
    [request] = server.requests
    assert request.target == "/data/in/../a//b%20%2B%25" and request.size > 10_000_000
    assert request.headers["x-amz-content-sha256"] == "STREAMING-UNSIGNED-PAYLOAD-TRAILER"
    assert "Credential=FAKEKEYID0123456789A/" in request.headers["authorization"]


def test_with_no_url_the_host_names_the_bucket_and_must_agree_with_the_scope(workspace):
    """No rule allows anything, so nothing is dialled; the names are pinned to loopback all the same."""
    hosts = ["data.s3.eu-west-1.amazonaws.com", "sts.eu-west-1.amazonaws.com"]
    script = """
attempt(boto3.client("s3").get_object, Bucket="data", Key="a/b")
for name, region in ("sts", "eu-west-1"), ("sts", "us-east-2"):
    attempt(boto3.client(name, region, endpoint_url="https://sts.eu-west-1.amazonaws.com").get_caller_identity)
attempt(boto3.client("sns", endpoint_url="https://sts.eu-west-1.amazonaws.com").list_topics)
"""
    lines = run(
        workspace, script, [], {"region": "eu-west-1"}, {"resolve": dict.fromkeys(hosts, "127.0.0.1")}
    )
    assert "aws/eu-west-1/data/a/b" in lines[0] and "aws:sts:GetCallerIdentity" in lines[1]
    assert ["another service or region" in line for line in lines] == [False, False, True, True]


def test_only_aws_own_names_are_claimed():
    service = fumehood.Policy.from_dict(
        {"network": {"mode": "proxy"}, "services": {"aws": {"protocol": "aws"}}}
    ).services["aws"]
    own = [
        "iam",
        "sts",
        "ec2.eu-west-1",
        "a.b.s3",
        "data.s3.dualstack.us-east-2",
        "bedrock-runtime.us-west-2",
    ]
    assert all(service.claims(f"{name}.amazonaws.com", 443) for name in own)
    customers = [
        "a1.execute-api.us-east-1",
        "execute-api.us-east-1",
        "ec2-192-0-2-1.compute-1",
        "s3.us-east-1.elb",
    ]
    customers += [
        "web-1.us-east-1.elb",
        "data.s3-website-us-east-1",
        "db.a1.us-east-1.rds",
        "x.ec2.us-east-1",
    ]
    assert not any(service.claims(f"{name}.amazonaws.com", 443) for name in customers)
    assert aws_hosts.places_of("iam.amazonaws.com") == {aws_hosts.Place("iam", "us-east-1")}


def test_missing_botocore_says_how_to_install_it(monkeypatch):
    from fumehood.broker.services.aws.service import AwsService

    monkeypatch.setattr(models, "find_spec", lambda name: None)
    with pytest.raises(fumehood.UnsupportedError) as caught:
        AwsService.credential("aws", AwsSettings(), gateway_for(fumehood.Policy()))
    assert "botocore>=" in caught.value.remedy


def test_a_listing_cannot_reach_the_folders_beside_an_allowed_one(moto, agent):
    bucket(moto, "beside", "reports/2024", "reports-old/b")
    script = """
s3 = boto3.client("s3")
for prefix in "reports/", "reports/20", "reports":
    attempt(s3.list_objects_v2, Bucket="beside", Prefix=prefix)
for key in "reports/2024", "reports/2024?versionId=null":
    attempt(s3.copy_object, Bucket="beside", Key="reports/copy", CopySource={"Bucket": "beside", "Key": key})
"""
    lines = agent(script, allow("aws:s3:*", "aws/*/beside/reports/**"))
    assert codes(lines) == ["ok", "ok", "AccessDenied", "ok", "AccessDenied"]


def test_a_session_token_that_is_repeated_in_hex_is_scrubbed(serve, ca, workspace, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", token := "fake-session-token-8Hq2Zr")
    spelt = token.encode().hex(" ")
    server = serve(routes={"*": lambda request: (200, [], f"before {spelt} after".encode())})
    script = "print(boto3.client('s3').get_object(Bucket='data', Key='a')['Body'].read().decode())"
    network = {"ca_file": str(ca.file), "resolve": {server.host: server.address}}
    (line,) = run(workspace, script, [allow("aws:*")], {"url": server.url}, network)
    assert line.startswith("before ") and spelt not in line
