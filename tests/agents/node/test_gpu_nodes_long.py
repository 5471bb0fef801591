"""Real agents and supervisors over the fake NVML library."""

import os

from tests.support.driver import GIB, MISMATCH, FakeDriver, card, mig_instance
from tests.support.site import is_alive, wait_until

SHOW_DEVICES = "import os, time; print('devices', repr(os.environ['CUDA_VISIBLE_DEVICES'])); time.sleep({})"


def reading(site, run, name):
    return site.api.get(f"runs/{run}/series/", params={"name": name, "kind": "reading"}).json().get("last")


def wait_for_reason(site, run, words):
    return wait_until(lambda: words in site.run(run)["waiting_reason"] and site.run(run))


def test_a_node_reports_its_gpus_and_a_task_gets_and_samples_only_its_own(site):
    driver = FakeDriver(site.folder, [card(2, power_mw=None, temperature=71, throttle=4), card(0), card(1)])
    site.start_agent(**driver.env | {"CUDA_VISIBLE_DEVICES": f"{card(1)['uuid']},2"})
    node = site.node()
    assert (node["driver"], node["cuda"], site.get("pools/lab/")["has_gpus"]) == ("550.54.15", "12.4", True)
    assert [(gpu["uuid"], gpu["memory_bytes"], gpu["capability"]) for gpu in node["gpus"]] == [
        (card(number)["uuid"], 24 * GIB, "8.6") for number in (1, 2)
    ]

    runs = [site.submit(SHOW_DEVICES.format(600), gpus=gpus) for gpus in (1, 1, 0)]
    assert [site.wait_for_line(run, "devices") for run in runs] == ["'1'", "'2'", "''"]
    assert wait_until(lambda: reading(site, runs[1], "gpu/2/temperature_celsius"))[0] == 71
    for name, value in {"utilization_percent": 0, "clock_mhz": 210, "throttle_reasons": 4}.items():
        assert reading(site, runs[1], f"gpu/2/{name}")[0] == value
    assert reading(site, runs[1], "gpu/2/power_watts") is None
    assert reading(site, runs[1], "gpu/1/temperature_celsius") is None


def test_a_gpu_in_outside_use_is_waited_for_and_its_process_is_left_alone(site):
    outsider = site.spawn(["sleep", "600"])
    driver = FakeDriver(site.folder, [card(0, computing=[outsider.pid], used=3 * GIB)])
    site.start_agent(**driver.env)
    run = site.submit(SHOW_DEVICES.format(600), gpus=1)
    assert wait_for_reason(site, run, "in use outside Pooldeck (1 process, 3 GB)")["state"] == "queued"

    driver.change_card(0, computing=[], used=0)
    site.wait_for_line(run, "devices")
    # Inside a container, the process ids that the driver reports can match unrelated processes.
    driver.change_card(0, computing=[outsider.pid, os.getpid()], used=GIB)
    wait_until(lambda: GIB in (reading(site, run, "gpu/0/memory_used_bytes") or []))
    site.post(f"runs/{run}/cancel/")
    site.wait_for(run, "cancelled")
    assert is_alive(outsider.pid)


def test_a_gpu_is_not_reused_until_its_memory_has_returned(site):
    driver = FakeDriver(site.folder, [card(0)])
    site.start_agent(**driver.env)
    first, second = (site.submit(SHOW_DEVICES.format(seconds), gpus=1) for seconds in (600, 0))
    site.wait_for_line(first, "devices")
    driver.change_card(0, used=20 * GIB)
    site.post(f"runs/{first}/cancel/")
    assert wait_for_reason(site, second, "20 GB")["tasks"][0]["attempts"] == []
    driver.change_card(0, used=0)
    site.wait_for(second, "completed")


def test_after_a_driver_update_the_agent_stays_up_and_says_what_is_wrong(site):
    site.start_agent(**FakeDriver(site.folder, [card(0)], init_error=MISMATCH).env)
    assert "differ in version" in site.node()["gpu_error"]
    site.wait_for(site.submit("pass"), "completed")
    refusal = site.cli("benchmark")
    assert (refusal.returncode, "differ in version" in refusal.stderr) == (1, True)


def test_a_hanging_driver_stalls_neither_heartbeats_nor_tasks(site):
    driver = FakeDriver(site.folder, [card(0)])
    site.start_agent(**driver.env)
    driver.change(hanging_functions=["nvmlDeviceGetUtilizationRates"])
    run = site.submit(SHOW_DEVICES.format(2), gpus=1)
    site.wait_for(run, "completed")
    seen = site.node()["last_seen_at"]
    wait_until(lambda: site.node()["last_seen_at"] > seen)


def test_a_benchmark_on_a_gpu_that_torch_cannot_use_fails_instead_of_using_the_cpu(site):
    # The MIG name matches no device, so a CUDA build finds no GPU even on a machine that has one.
    site.start_agent(**FakeDriver(site.folder, [card(0, mig=[mig_instance(1)])]).env)
    result = site.cli("benchmark", "--dim", 64, "--seconds", 1)
    assert result.returncode == 1
    assert "failed: A GPU was asked for" in result.stderr
    assert site.get("runs/")["results"][0]["summary"] == {}


def test_simulated_gpus_schedule_have_no_readings_and_benchmark_on_the_cpu(site):
    site.start_agent("--simulate-gpus", 2)
    pool = site.get("pools/lab/")
    assert (pool["has_gpus"], pool["has_simulated_gpus"], pool["capacity"]["free"]["gpus"]) == (False, True, 2)
    run = site.submit(SHOW_DEVICES.format(0), gpus=2)
    assert site.wait_for_line(run, "devices") == "''"

    result = site.cli("benchmark", "--dim", 64, "--seconds", 1, "--threads", 1)
    assert (result.returncode, result.stdout.count("CPU, 1 thread (simulated GPU)")) == (0, 2)
    assert reading(site, 2, "gpu/0/utilization_percent") is None
