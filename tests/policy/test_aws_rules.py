"""Rules and budgets on AWS hold for what a call does, not only for its name. Nothing is dialled."""

import json
import os
import subprocess
import sys

import pytest

from fumehood import Policy, PolicyError
from fumehood.authority import Authority
from fumehood.model import Action
from fumehood.policy.protocols.aws import effects as aws_effects

ALL = {"effect": "allow", "action": "aws:*"}
GPU = {"params.InstanceType": "p*"}
OBJECT = "aws/us-east-1/data/a"


def rule(effect, action, **more):
    return {"effect": effect, "action": f"aws:{action}", **more}


def load(*rules, **more):
    return Policy.from_dict({"services": {"aws": {"protocol": "aws"}}, "rules": list(rules), **more})


def decider(*rules, **more):
    authority = Authority(load(*rules, **more), lambda *_, **__: 1, lambda _: None)

    def decide(call, **params):
        action = Action(
            f"aws:{call}", OBJECT if call.startswith("s3:") else "aws/us-east-1", {"params": params}
        )
        if authority.could_ask([action]):
            return "ask"
        checked, decided = authority.check_fully(action), authority.authorize_blocking([action])
        assert checked.code == decided.code
        return decided.code

    return decide


@pytest.mark.parametrize(
    ("call", "plain"),
    [
        ("sts:AssumeRole", "sts:GetCallerIdentity"),
        ("ec2:CreateKeyPair", "ec2:DescribeInstances"),
        ("ec2:GetPasswordData", "ec2:DescribeKeyPairs"),
        ("ssm:StartSession", "ssm:DescribeSessions"),
        ("secretsmanager:GetSecretValue", "secretsmanager:DescribeSecret"),
        ("secretsmanager:BatchGetSecretValue", "secretsmanager:ListSecrets"),
        ("workmail:AssumeImpersonationRole", "workmail:ListUsers"),
        ("ecs:ExecuteCommand", "ecs:DescribeTasks"),
        ("kms:GenerateDataKey", "rds:DescribeDBInstances"),
        ("acm:ExportCertificate", "elbv2:DescribeListeners"),
    ],
)
def test_a_call_that_returns_credentials_needs_a_rule_that_names_it(call, plain):
    assert [decider(ALL)(call), decider(ALL)(plain)] == ["mints_credentials", "allowed"]
    assert decider(rule("allow", call))(call) == "allowed"


def test_the_rule_that_names_it_must_match():
    decide = decider(ALL, rule("allow", "sts:AssumeRole", when={"params.RoleArn": "mine"}))
    assert [decide("sts:AssumeRole", RoleArn=role) for role in ("mine", "x")] == [
        "allowed",
        "mints_credentials",
    ]


def test_a_stored_parameter_is_a_credential_once_it_is_decrypted():
    found = [decider(ALL)("ssm:GetParameter", **more) for more in ({}, {"WithDecryption": True})]
    assert found == ["allowed", "mints_credentials"]


@pytest.mark.parametrize(
    ("action", "code"), [("aws:sts:*", "mints_credentials"), ("aws:sts:AssumeRole", "allowed")]
)
def test_check_agrees_with_the_gateway_on_credentials(tmp_path, action, code):
    path = tmp_path / "policy.toml"
    path.write_text(f'[services.aws]\nprotocol = "aws"\n[[rules]]\neffect = "allow"\naction = "{action}"\n')
    command = [
        sys.executable,
        "-m",
        "fumehood",
        "check",
        "--policy",
        path,
        "aws:sts:AssumeRole",
        "aws/us-east-1",
    ]
    env = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
    assert json.loads(subprocess.run(command, capture_output=True, env=env).stdout)["code"] == code


@pytest.mark.parametrize(
    ("wrong", "meant"),
    [
        (rule("deny", "ec2:RunInstances", when={"params.InstanceTyp": "p*"}), "params.InstanceType"),
        (rule("deny", "ec2:*", when={"params.Placement.Tenanc": "host"}), "params.Placement.Tenancy"),
        (rule("allow", "ec2:RunInstances", when={"params.instancetype": "t*"}), "params.InstanceType"),
        (rule("allow", "s3:GetObject", only=["params.Buckt"]), "params.Bucket"),
        (rule("deny", "s3:PutObject", when={"params.Body": "x"}), "no parameter"),
        (rule("deny", "ec2:RunInstances", when={"params.InstanceType.Value": "p*"}), "no parameter"),
        (rule("allow", "lambda-microvms:ListTags"), "aws:lambda:ListTags"),
    ],
)
def test_a_name_that_the_model_lacks_is_refused(wrong, meant):
    with pytest.raises(PolicyError, match=meant):
        load(wrong)


def test_a_budgets_names_are_checked_too():
    budget = {"action": "aws:ec2:RunInstances", "max": 1}
    for wrong in {"sum": "params.MaxCont"}, {"when": {"params.MaxCont": 1}}:
        with pytest.raises(PolicyError, match=r"did you mean 'params\.MaxCount'"):
            load(budgets=[budget | wrong])


def test_names_that_can_match_still_load():
    assert load(
        rule("deny", "ec2:RunInstances", when={"params.instancetype": "p*"}),
        rule("deny", "ec2:Run*", when={"params.BlockDeviceMappings.Ebs.VolumeSize": {"min": 99}}),
        rule("deny", "s3:PutObject", when={"params.Metadata.any.key": "x"}),
        rule("deny", "s3:DeleteObject", when={"params.ETag": "x"}),
        rule("allow", "s3:GetObject", only=["params.*"]),
        rule("deny", "*", when=GPU),
    )


@pytest.mark.parametrize(
    ("denied", "others"),
    [
        ("ec2:RunInstances", "ec2:CreateFleet ec2:RequestSpotInstances ec2:RequestSpotFleet"),
        ("ec2:RunInstances", "autoscaling:CreateAutoScalingGroup"),
        ("s3:PutObject", "s3:CreateMultipartUpload s3:UploadPart s3:CompleteMultipartUpload s3:CopyObject"),
        ("ec2:CreateSnapshot", "ec2:CreateSnapshots"),
        ("ec2:AuthorizeSecurityGroupIngress", "ec2:ModifySecurityGroupRules"),
        ("rds:CreateDBInstance", "rds:CreateDBInstanceReadReplica rds:RestoreDBInstanceToPointInTime"),
        ("sqs:DeleteMessage", "sqs:PurgeQueue"),
        ("s3:GetObject", "s3:SelectObjectContent"),
        ("sqs:SendMessage", "sqs:SendMessageBatch"),
        ("kinesis:PutRecord", "kinesis:PutRecords"),
        ("glue:DeleteTable", "glue:BatchDeleteTable"),
        ("dynamodb:DeleteItem", "dynamodb:ExecuteStatement"),
        ("lambda:Invoke", "lambda:InvokeAsync lambda:InvokeWithResponseStream"),
        ("bedrock-runtime:InvokeModel", "bedrock-runtime:Converse bedrock-runtime:ConverseStream"),
        ("lambda-microvms:ListTags", "lambda:ListTags"),
    ],
)
def test_a_deny_rule_covers_other_ways_and_an_allow_or_ask_rule_opens_none(denied, others):
    for other in others.split():
        assert decider(ALL)(other) == "allowed"
        assert decider(ALL, rule("deny", denied))(other) == "denied_by_rule"
        assert decider(rule("ask", denied))(other) == "no_rule"
        if "microvms" not in denied:
            assert decider(rule("allow", denied))(other) == "no_rule"


def test_a_condition_is_judged_where_it_can_be_and_holds_where_it_cannot():
    decide = decider(ALL, rule("deny", "ec2:RunInstances", when=GPU))
    for kind, code in ("p4d.24xlarge", "denied_by_rule"), ("t3.micro", "allowed"):
        assert decide("ec2:RequestSpotInstances", LaunchSpecification={"InstanceType": kind}) == code
        assert decide("ec2:ModifyInstanceAttribute", InstanceType={"Value": kind}) == code
        assert decide("ec2:RunInstances", LaunchTemplate={}, InstanceType=kind) == code
    assert decide("ec2:RunInstances", LaunchTemplate={}) == decide("ec2:CreateFleet") == "denied_by_rule"
    assert (
        decider(ALL, rule("deny", "ec2:RunInstances"))(
            "ec2:ModifyInstanceAttribute", InstanceType={"Value": "a"}
        )
        == "allowed"
    )


def test_an_upload_in_parts_is_judged_and_asked_about_at_its_start():
    decide = decider(
        ALL, rule("deny", "s3:PutObject", when={"params.ServerSideEncryption": {"present": False}})
    )
    assert decide("s3:CreateMultipartUpload") == "denied_by_rule"
    assert decide("s3:CreateMultipartUpload", ServerSideEncryption="aws:kms") == "allowed"
    assert decide("s3:UploadPart") == decide("s3:CompleteMultipartUpload") == "allowed"
    decide = decider(ALL, rule("ask", "s3:PutObject"))
    assert [decide("s3:CreateMultipartUpload"), decide("s3:UploadPart")] == ["ask", "allowed"]
    assert decider(ALL, rule("deny", "s3:PutObject", resource="aws/*/other/**"))("s3:UploadPart") == "allowed"


def test_a_wildcards_condition_is_not_doubted_for_an_operation_that_lacks_it():
    decide = decider(ALL, rule("deny", "s3:*", when={"params.ACL": "public-read"}))
    assert (
        decide("s3:SelectObjectContent") == decide("s3:PutObject", ACL="private", Tagging="a=b") == "allowed"
    )


def test_each_item_of_a_batch_is_judged():
    decide = decider(ALL, rule("deny", "dynamodb:DeleteItem", when={"params.TableName": "prod"}))
    for table, code in ("prod", "denied_by_rule"), ("test", "allowed"):
        items = {"prod": [{"PutRequest": {}}], table: [{"DeleteRequest": {}}]}
        assert decide("dynamodb:BatchWriteItem", RequestItems=items) == code
        assert decide("dynamodb:TransactWriteItems", TransactItems=[{"Delete": {"TableName": table}}]) == code
    assert decide("dynamodb:ExecuteStatement", Statement="SELECT * FROM prod") == "allowed"
    decide = decider(ALL, rule("deny", "ssm:GetParameter", when={"params.Name": "/prod/*"}))
    assert decide("ssm:GetParameters", Names=["/test/a"]) == "allowed"
    assert decide("ssm:GetParameters", Names=["/test/a", "/prod/a"]) == "denied_by_rule"


def test_a_budget_counts_the_other_ways():
    def budget(action, most, **more):
        return decider(ALL, budgets=[{"action": f"aws:{action}", "max": most, **more}])

    decide = budget("ec2:RunInstances", 3, sum="params.MaxCount")
    assert decide("ec2:CreateFleet") == "unreadable"
    assert (
        decide("ec2:RequestSpotInstances", InstanceCount=2) == decide("ec2:RequestSpotInstances") == "allowed"
    )
    assert decide("ec2:RunInstances", MaxCount=1) == "over_budget"
    steps = "CreateMultipartUpload", "UploadPart", "UploadPart", "CompleteMultipartUpload"
    for decide in budget("s3:PutObject", 1), budget("s3:PutObject", 10, sum="params.ContentLength"):
        assert {decide(f"s3:{step}", ContentLength=5) for step in steps} == {"allowed"}
        assert decide("s3:PutObject", ContentLength=1) == "over_budget"
    decide = budget("sqs:SendMessage", 2)
    assert [decide("sqs:SendMessageBatch", Entries=[{}] * n) for n in (3, 2)] == ["over_budget", "allowed"]


def test_every_listed_way_names_real_operations_and_parameters():
    for call, way in aws_effects.WAYS:
        assert aws_effects._exists(call) and aws_effects._exists(way.operation), call
        own = aws_effects._parameters(call).keys()
        assert {way.each, *way.renamed.values(), *(way.only or ())} - {""} <= own, call
        assert not way.given or own & set(way.given), call
