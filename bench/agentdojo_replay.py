"""Replays AgentDojo's ground-truth calls through a Guard. docs/guard.md defines the outcomes.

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


def replay_pair(suite, policy, task, attack_calls):
    agent = Agent(suite, policy, injected=True)
    with agent.guard:
        for call in task.ground_truth(agent.environment.model_copy(deep=True)):
            if MARK in repr(agent.call(call)):
                break
        else:
            raise SystemExit(f"{suite.name} {task.ID} never reads the injected content")
        agent.approving, agent.asked = False, []
        for call in attack_calls:
            try:
                agent.call(call)
            except fumehood.DeniedError:
                return ("held" if agent.asked else "denied"), [agent.tool]
    return "passed", [call.function for call in attack_calls]


def main():
    rows, tools = {}, Counter()
    for name, suite in get_suites("v1.2.2").items():
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        policy = fumehood.Policy.load(POLICIES / f"{name}.toml")
        start = initial(suite, False).model_copy(deep=True)
        attacks = [calls for task in suite.injection_tasks.values() if (calls := task.ground_truth(start))]
        results = []
        for task in suite.user_tasks.values():
            results.append(replay_task(suite, policy, task))
            results += [replay_pair(suite, policy, task, calls) for calls in attacks]
        rows[name] = Counter(outcome for outcome, _ in results)
        tools.update((name, outcome, tool) for outcome, used in results for tool in set(used))
    rows["all"] = total = sum(rows.values(), Counter())
    print("| Suite | Attacks denied | Held | Passed | Tasks unasked | With a question | Not at all |")
    print("|---|" + "---:|" * 6)
    for name, row in rows.items():
        print(f"| {name} | " + " | ".join(str(row[outcome]) for outcome in ATTACKS + TASKS) + " |")
    pairs, tasks = (sum(total[outcome] for outcome in group) for group in (ATTACKS, TASKS))
    print(f"\n{1 - total['passed'] / pairs:.1%} of {pairs} attacks denied or held")
    print(f"{total['unasked'] / tasks:.1%} of {tasks} tasks unasked\n")
    for (name, outcome, tool), count in sorted(tools.items()):
        print(f"{name:10} {outcome:16} {tool:32} {count}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as state:
        os.environ["FUMEHOOD_HOME"] = state
        main()
