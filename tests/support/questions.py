"""Puts a question to a person, as an authority does."""

from fumehood.authority.approvals import Question, request_line
from fumehood.model import new_id


def question_for(state, owner, policy, actions, rule, shown=None, environ={}):  # noqa: B006
    line = request_line(id := new_id("ap"), owner, policy, actions, rule, shown or {})
    return Question(str(state), owner, policy.approvals, id, line, environ)
