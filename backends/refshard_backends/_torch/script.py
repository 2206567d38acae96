"""Recording a script that carries its own copy of the functions of `plain` that it calls."""

from __future__ import annotations

import ast
import inspect

from refshard_backends._record.stage import Expression, Recorder, with_imports
from refshard_backends._torch import plain


class ForScript(ast.NodeTransformer):
    """Leaves out what only the adapter needs: annotations, and checks of its limits."""

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if ast.unparse(node).startswith("within(") else node


class TorchRecorder(Recorder):
    def member(self, module: str, name: str, alias: str | None = None) -> Expression:
        if module == plain.__name__:
            return Expression(self, name)
        return super().member(module, name, alias)

    def source(self) -> str:
        imports, _, body = super().source().partition("\n\n")
        needed, copies, unread = [], {}, [ast.parse(body)]
        while unread:
            for name in {node.id for node in ast.walk(unread.pop()) if isinstance(node, ast.Name)}:
                function = getattr(plain, name, None)
                if name in plain.IMPORTS:
                    needed.append(plain.IMPORTS[name])
                elif getattr(function, "__module__", "") == plain.__name__ and name not in copies:
                    unread.append(
                        ForScript().visit(ast.parse(inspect.getsource(vars(plain)[name])))
                    )
                    copies[name] = ast.unparse(unread[-1])
        source = "\n\n".join([imports, *map(copies.__getitem__, sorted(copies)), body])
        return with_imports(source, *needed)
