"""Checks an MPIJob against the schema of the operator that will run it. It needs jsonschema.

    kubectl get crd mpijobs.kubeflow.org -o yaml > crd.yaml
    python launch/kubernetes/check_schema.py crd.yaml [MPIJOB]

The operator's manifests/base/kubeflow.org_mpijobs.yaml serves as well.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import jsonschema
import yaml


def forbid_unknown_fields(schema: dict[str, Any]) -> None:
    """A cluster may drop them without a word."""
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    children = [schema.get("items"), schema.get("additionalProperties")]
    for child in [*children, *schema.get("properties", {}).values()]:
        if isinstance(child, dict):
            forbid_unknown_fields(child)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crd", type=Path)
    parser.add_argument(
        "mpijob", type=Path, nargs="?", default=Path(__file__).with_name("mpijob.yaml")
    )
    paths = parser.parse_args()
    crd, job = (yaml.safe_load(x.read_text()) for x in (paths.crd, paths.mpijob))
    versions = {f"{crd['spec']['group']}/{x['name']}": x for x in crd["spec"]["versions"]}
    if job["kind"] != crd["spec"]["names"]["kind"] or job["apiVersion"] not in versions:
        sys.exit(f"{paths.crd} does not define {job['kind']} of {job['apiVersion']}.")
    schema = versions[job["apiVersion"]]["schema"]["openAPIV3Schema"]
    forbid_unknown_fields(schema)
    if errors := list(jsonschema.Draft4Validator(schema).iter_errors(job)):
        sys.exit("\n".join(f"{x.json_path}: {x.message}" for x in errors))
    print(f"{paths.mpijob} is valid.")


if __name__ == "__main__":
    main()
