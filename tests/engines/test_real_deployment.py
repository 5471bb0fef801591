"""Starts the files in deploy/kubernetes on a real cluster, with the image that `fetch_deployment` has built."""

import contextlib
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.support.kubernetes import ADDRESS, DEPLOY
from tests.support.services import SECRET_KEY, Minio, Postgres, Redis, free_port
from tests.support.site import wait_until


def for_pods(site, url):
    """Return an address at which pods reach a service that listens on loopback."""
    port, inner = free_port(), re.search(r"127.0.0.1:(\d+)", url)
    site.spawn(["busybox", "nc", "-ll", "-p", port, "-e", "busybox", "nc", "127.0.0.1", inner[1]])
    return url.replace(inner[0], f"{ADDRESS}:{port}")


def deploy(kubernetes, variables):
    image, env = f"{kubernetes.registry}/pooldeck", kubernetes.site.env()
    pulling = ["buildah", "pull", "-q", f"docker-archive:{sys.prefix}/server-image.tar"]
    built = subprocess.check_output(pulling, env=env, text=True).strip()
    subprocess.run(["buildah", "push", "--tls-verify=false", built, image], env=env, check=True)
    path = shutil.copytree(DEPLOY, kubernetes.folder / "deploy") / "kustomization.yaml"
    # The one node has too few cores for what six servers request.
    smaller = "- {op: replace, path: /spec/template/spec/containers/0/resources/requests/cpu, value: 50m}"
    changes = {"images": [{"name": "pooldeck", "newName": image}]}
    changes["patches"] = [{"target": {"kind": "Deployment"}, "patch": smaller}]
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes))
    kubernetes.kubectl("apply", "-k", path.parent)
    values = (f"--from-literal={name}={value}" for name, value in variables.items())
    kubernetes.kubectl("-n", "pooldeck", "create", "secret", "generic", "pooldeck", *values)
    kubernetes.kubectl("-n", "pooldeck", "wait", "--for=condition=Available", "deployment", "--all", "--timeout=400s")


@pytest.mark.timeout(900)
def test_the_deployment_starts_and_a_benchmark_runs_through_it(kubernetes, new_site):
    with contextlib.closing(Postgres()) as postgres, contextlib.closing(Redis()) as redis:
        site, variables = new_site, Minio(new_site).settings
        variables |= {"POOLDECK_DATABASE_URL": postgres.url, "POOLDECK_REDIS_URL": redis.url}
        variables = {name: for_pods(site, url) if "//" in str(url) else url for name, url in variables.items()}
        deploy(kubernetes, variables | {"POOLDECK_SECRET_KEY": SECRET_KEY, "POOLDECK_STORAGE": "s3://runs"})

        # The cluster has no ingress controller, so the test talks to a pod.
        web = ["-n", "pooldeck", "get", "pods", "-l", "app.kubernetes.io/name=pooldeck", "-o"]
        name, address = kubernetes.kubectl(*web, "jsonpath={.items[0].metadata.name} {.items[0].status.podIP}").split()
        assert "/sign-in/link/" in kubernetes.kubectl("-n", "pooldeck", "logs", name)
        site.url = f"http://{address}:8600"
        site.token = kubernetes.kubectl(
            "-n", "pooldeck", "exec", name, "--", "pooldeck", "token", "create", "t"
        ).strip()
        site.api = site.client(site.token)
        site.post("pools/", name="lab")
        site.start_agent(POOLDECK_URL=site.url, POOLDECK_TOKEN=site.post("pools/lab/join-tokens/")["token"])
        run = site.post("benchmarks/", pool="lab", dim=256, threads=1)["id"]
        wait_until(lambda: site.run(run)["summary"].get("squarings", {}).get("count", 0) > 10, 120, pause=1)
