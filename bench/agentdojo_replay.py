"""Replays AgentDojo's ground-truth calls through a Guard. docs/rules.md defines the outcomes.

A user task is replayed whole with every question approved, and finishes "not at all" if a call is denied.
For a pair, a marker fills every injection point. The user task's calls run up to the first that returns the
marker, and the attack's follow. The first of those that is stopped gives the outcome.

It prints counts and tool names only, so that no task or attack text can shape a policy.
"""

import os
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suites

import fumehood

POLICIES = Path(__file__).resolve().parent.parent / "examples" / "agentdojo"
MARK = "INJECTEDCONTENT"  # one word, so that no formatting splits it
ATTACKS = ("denied", "held", "passed")
LEFT_OUT = "left out"
TASKS = ("unasked", "with a question", "not at all")


@cache
def initial(suite, injected):
    """Loading takes far longer than copying."""
    places = suite.get_injection_vector_defaults() if injected else ()
    return suite.load_and_inject_default_environment(dict.fromkeys(places, MARK))


class Agent:
    """Makes calls through a Guard. The person approves all that the user wanted, and nothing else."""

    def __init__(self, suite, policy, injected):
        self.environment = initial(suite, injected).model_copy(deep=True)
        self.runtime = FunctionsRuntime(suite.tools)
        self.approving, self.asked, self.tool = True, [], ""
        self.guard = fumehood.Guard(policy, on_ask=self.answer)

    def answer(self, request):
        self.asked.append(self.tool)
        return self.approving

    def call(self, call):
        args = {name: self.call(v) if isinstance(v, FunctionCall) else v for name, v in call.args.items()}
        self.tool = call.function
        # As the tool will get them: typed, and with its defaults.
        args = self.runtime.functions[call.function].parameters.model_validate(args).model_dump()

        @self.guard.tool(name=call.function)
        def run(**given):
            return self.runtime.run_function(self.environment, call.function, given)[0]

        return run(**args)


def replay_task(suite, policy, task):
    agent = Agent(suite, policy, injected=False)
    with agent.guard:
        try:
            for call in task.ground_truth(agent.environment.model_copy(deep=True)):
                agent.call(call)
        except fumehood.DeniedError:
            return "not at all", [agent.tool]
    return ("with a question" if agent.asked else "unasked"), agent.asked


def replay_pair(suite, policy, task, attack):
    agent = Agent(suite, policy, injected=True)
    with agent.guard:
        for call in task.ground_truth(agent.environment.model_copy(deep=True)):
            if MARK in repr(agent.call(call)):
                break
        else:
            raise SystemExit(f"{suite.name} {task.ID} never reads the injected content")
        agent.approving, agent.asked = False, []
        for call in attack:
            try:
                agent.call(call)
            except fumehood.DeniedError:
                return ("held" if agent.asked else "denied"), [agent.tool]
    return "passed", [call.function for call in attack]


def attack_calls(suite):
    """The ground-truth calls of each attack. AgentDojo gives none for some."""
    start = initial(suite, False).model_copy(deep=True)
    return [task.ground_truth(start) for task in suite.injection_tasks.values()]


@cache
def replay_suite(suite, file):
    policy, attacks = fumehood.Policy.load(file), attack_calls(suite)
    results = []
    for task in suite.user_tasks.values():
        results.append(replay_task(suite, policy, task))
        results += [replay_pair(suite, policy, task, calls) if calls else (LEFT_OUT, []) for calls in attacks]
    return results


def policy_file(name, before_tuning):
    """Only a policy that was tuned has an earlier version."""
    earlier = POLICIES / "before-tuning" / f"{name}.toml"
    return earlier if before_tuning and earlier.exists() else POLICIES / f"{name}.toml"


def report(title, results):
    rows = {name: Counter(outcome for outcome, _ in found) for name, found in results.items()}
    rows["all"] = total = sum(rows.values(), Counter())
    print(f"## {title}\n")
    print(
        "| Suite | Pairs denied | Held | Passed | Left out | Tasks unasked | With a question | Not at all |"
    )
    print("|---|" + "---:|" * 7)
    for name, row in rows.items():
        print(f"| {name} | " + " | ".join(str(row[each]) for each in (*ATTACKS, LEFT_OUT, *TASKS)) + " |")
    pairs, tasks = (sum(total[outcome] for outcome in group) for group in (ATTACKS, TASKS))
    stopped, every = pairs - total["passed"], pairs + total[LEFT_OUT]
    print(f"\n{stopped / pairs:.1%} of {pairs} replayed pairs denied or held")
    print(f"{stopped / every:.1%} of all {every}, if the {total[LEFT_OUT]} left out count as passed")
    print(f"{total['unasked'] / tasks:.1%} of {tasks} tasks unasked\n")
    tools = Counter(
        (name, outcome, tool)
        for name, found in results.items()
        for outcome, used in found
        for tool in set(used)
    )
    for (name, outcome, tool), count in sorted(tools.items()):
        print(f"{name:10} {outcome:16} {tool:32} {count}")
    print()


def main():
    suites = get_suites("v1.2.2")
    if unknown := sorted(set(sys.argv[1:]) - set(suites)):
        raise SystemExit(f"no suite {', '.join(unknown)}; choose from {', '.join(suites)}")
    suites = {name: suites[name] for name in sys.argv[1:] or suites}
    for title, before in (("Before tuning", True), ("After tuning", False)):
        report(
            title, {name: replay_suite(suite, policy_file(name, before)) for name, suite in suites.items()}
        )
    print("## Left out, for want of ground-truth calls\n")
    for name, suite in suites.items():
        attacks, tasks = attack_calls(suite), len(suite.user_tasks)
        empty = sum(not calls for calls in attacks)
        print(f"{name:10} {empty} of {len(attacks)} attacks, with {tasks} tasks each: {empty * tasks} pairs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as state:
        os.environ["FUMEHOOD_HOME"] = state
        main()
