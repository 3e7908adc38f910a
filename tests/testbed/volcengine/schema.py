"""Checks a JSON document against one of the SDK's models."""

from types import SimpleNamespace

from tests.testbed.volcengine.protocol import Refusal, check

SCALARS = {"str": (str,), "bool": (bool,), "int": (int,), "float": (int, float)}
# All that a model reads of its configuration. A real one would touch process-wide logging.
VALIDATING = SimpleNamespace(client_side_validation=True)


def validate(package, kind, value, where=""):
    if kind in SCALARS:
        check(type(value) in SCALARS[kind], f"{where} must be {kind}, not {type(value).__name__}")
    elif kind.startswith("list["):
        check(isinstance(value, list), f"{where} must be a list")
        for index, item in enumerate(value):
            validate(package, kind[len("list[") : -1], item, f"{where}[{index}]")
    else:
        _validate_object(package, getattr(package, kind), value, where)


def _validate_object(package, model, value, where):
    check(isinstance(value, dict), f"{where or 'The body'} must be an object")
    attributes = {key: attribute for attribute, key in model.attribute_map.items()}
    for key, item in value.items():
        path = f"{where}.{key}" if where else key
        check(key in attributes, f"{path} is not a field of {model.__name__}")
        validate(package, model.swagger_types[attributes[key]], item, path)
    try:
        model(**{attributes[key]: item for key, item in value.items()}, _configuration=VALIDATING)
    except ValueError as error:
        code = "MissingParameter" if "must not be `None`" in str(error) else "InvalidParameter"
        raise Refusal(code, f"{where or model.__name__}: {error}") from None
