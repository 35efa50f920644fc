"""Reads a script's source, without running it, for the arguments that it accepts and the seed that it sets."""

import ast
import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence

# These libraries derive the options from the fields of a class or the parameters of a function.
_SIGNATURE_PARSER = re.compile(r"\b(tyro|simple_parsing|draccus|pyrallis|jsonargparse|fire|typer|HfArgumentParser)\b")
_CONFIG_READ = re.compile(r"(?:\w+\.)?(?:config|cfg|conf|params|hparams)\.([\w.]+)")
# For each global generator that a trial seeds: the calls that seed it, and those that draw from it.
_GENERATOR_CALLS = {
    "random": (r"random\.seed", r"random\.[a-z]\w+|(keras|tensorflow)\..+"),
    "numpy": (r"numpy\.random\.seed", r"numpy\.random\.(?!default_rng)[a-z]\w+|sklearn\.(?!datasets\.(load|fetch)).+"),
    "torch": (r"torch\.(random\.)?manual_seed", r"torch\.(rand\w*|nn\.[A-Z]\w+)|torchvision\.models.+|.+_pretrained"),
}
_SEEDS_ALL = re.compile(r"(\w*lightning|transformers|accelerate|keras|tensorflow)\..*(seed_everything|set_\w*seed)")
_PRIVATE_GENERATOR = re.compile(r"random\.Random|numpy\.random\.(default_rng|RandomState)|jax\.random\.(PRNGKey|key)")
# A seed that is computed, or whose default requests a random one.
_VARIABLE_SEED = re.compile(
    r"LABSWEEP_SEED|context\.seed|SystemRandom"
    r"|seed\w*(: [^=]+)? ?[=(] ?(None|-1|.*\b((time\w*|now|getpid|u?rand\w*|getrandbits)\(|trial\.number))"
    r"|'[\w-]*seed\w*'(\)$|, (None|-1|(?!.*default=(?!None|-)).*(type|help|action)=))",
    re.IGNORECASE | re.MULTILINE,
)


def parse_sources(sources: Iterable[bytes]) -> list[ast.Module]:
    """Skip a file with invalid syntax, since running it reports the error."""
    modules = []
    for source in sources:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            modules.append(ast.parse(source))
    return modules


def find_argument_names(modules: Sequence[ast.Module]) -> set[str]:
    """Return the options that the script declares or, if it declares none, the configuration keys that it reads."""
    nodes = [node for module in modules for node in ast.walk(module)]
    imports = " ".join(ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
    parses_signatures = bool(_SIGNATURE_PARSER.search(imports))
    options: set[str] = set()
    keys: set[str] = set()
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(attr=name) | ast.Name(name), arguments):
                strings = [each.value for each in arguments if isinstance(each, ast.Constant)]
                if name in ("add_argument", "add_option", "option"):
                    options.update(str(word)[2:] for word in strings if str(word).startswith("--"))
                elif name.startswith("DEFINE_") or name == "get":
                    (keys if name == "get" else options).update(map(str, strings[:1]))
            case ast.AnnAssign(ast.Name(name)) if parses_signatures:
                options.add(name)
            case ast.FunctionDef(args=parameters) if re.search(r"\b(fire|typer)\b", imports):
                separator = "-" if "typer" in imports else "_"
                options.update(each.arg.replace("_", separator) for each in parameters.args + parameters.kwonlyargs)
            case ast.Attribute(ctx=ast.Load()) | ast.Subscript(ctx=ast.Load()):
                path = re.sub(r"\['(\w+)'\]", r".\1", ast.unparse(node))
                if read := _CONFIG_READ.fullmatch(path):
                    keys.add(read[1])
    return options or keys


def find_fixed_seed(modules: Sequence[ast.Module], function_name: str | None = None) -> str | None:
    """Return the call by which the code seeds itself, if the trial's seed then evidently reaches none of its draws.

    None is no proof that the seed has an effect. The code need not draw any numbers, for example.

    Args:
        modules: The code's files.
        function_name: The function that a trial calls after seeding. By default it runs the files' top level.
    """
    aliases = _read_import_aliases(modules)
    seeded_generators: set[str] = set()
    seeding_call = None
    if any(_VARIABLE_SEED.search(ast.unparse(module)) for module in modules):
        return None
    for call in _iter_reachable_calls(modules, function_name):
        first_name, dot, attributes = ast.unparse(call.func).partition(".")
        name = aliases.get(first_name, first_name) + dot + attributes
        generators = {
            generator
            for generator, (seeding, _) in _GENERATOR_CALLS.items()
            if re.fullmatch(seeding, name) or _SEEDS_ALL.fullmatch(name)
        }
        if generators or _PRIVATE_GENERATOR.fullmatch(name):
            if not call.args and not call.keywords:
                return None
            seeded_generators |= generators
            seeding_call = seeding_call or ast.unparse(call)
        elif not re.search("Tokenizer|random_state=", ast.unparse(call)) and any(
            generator not in seeded_generators and re.fullmatch(drawing, name)
            for generator, (_, drawing) in _GENERATOR_CALLS.items()
        ):
            return None
    return seeding_call


def _read_import_aliases(modules: Sequence[ast.Module]) -> dict[str, str]:
    """Map each name that an import binds to its qualified name."""
    aliases: dict[str, str] = {}
    for node in (node for module in modules for node in ast.walk(module)):
        if isinstance(node, ast.Import):
            aliases |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            aliases |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    return aliases


def _iter_reachable_calls(modules: Sequence[ast.Module], function_name: str | None) -> Iterator[ast.Call]:
    """Yield calls in approximate order of execution. A function or class is entered where its name is first used."""
    definition_types = ast.FunctionDef | ast.ClassDef
    definitions = {node.name: node for module in modules for node in module.body if isinstance(node, definition_types)}
    pending: list[tuple[ast.AST, bool]] = [
        (node, False)
        for node in (
            [ast.Name(function_name)]
            if function_name
            else [node for module in modules for node in module.body if not isinstance(node, definition_types)][::-1]
        )
    ]
    while pending:  # a post-order traversal; not recursive, since the chain of definitions may be long
        node, is_visited = pending.pop()
        if isinstance(node, ast.Call):
            if is_visited:
                yield node
                continue
            pending.append((node, True))
        children = list(ast.iter_child_nodes(node))
        name = node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None
        if name in definitions:
            children += definitions.pop(name).body
        pending += [(child, False) for child in reversed(children)]
