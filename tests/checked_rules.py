"""Finds the rules of the specification that a file's tests check. Comments do not count."""

import ast
import re


def checked_in(source):
    """The rules that a test names in an assertion, or in a decorator if it asserts anything.

    The decorator may be `pytest.mark.rule`, or a `parametrize` that holds the rule that each
    refusal must cite. Constants of the file are followed.
    """
    module = ast.parse(source)
    constants = {
        target.id: node.value
        for node in module.body
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    waiting = []
    for node in module.body:
        is_test = isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
        if is_test and (assertions := list(_assertions(node))):
            waiting += [*assertions, *node.decorator_list]
    found = set()
    while waiting:
        for node in ast.walk(waiting.pop()):
            if isinstance(node, ast.Name) and node.id in constants:
                waiting.append(constants.pop(node.id))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                found.update(re.findall(r"\b[A-Z]+-\d+\b", node.value))
    return found


def _assertions(test):
    """The condition of each `assert`, each call of `raises` or of an `assert_...` function, and
    what each loop over these runs through."""
    for node in ast.walk(test):
        if isinstance(node, ast.Assert):
            yield node.test
        elif isinstance(node, ast.Call) and re.search(r"raises$|assert_", ast.unparse(node.func)):
            yield node
        elif isinstance(node, ast.For) and any(any(_assertions(each)) for each in node.body):
            yield node.iter
