import json


def test_an_arrival_and_a_departure_by_script_are_in_the_audit_log(site):
    def cli(*words, **env):
        done = site.cli(*words, **env)
        return done.stdout.strip() or done.stderr

    cli("project", "create", "vision"), cli("user", "add", "robot", "--service")
    cli("project", "add-member", "vision", "robot"), site.post("pools/", name="lab")
    assert "4 GPUs" in cli("project", "quota", "vision", "lab", 4)
    token = cli("token", "create", "=SUM(1)", "--user", "robot", "--project", "vision", "--read-only")
    assert "viewer" in cli("project", "list", POOLDECK_TOKEN=token)
    assert "limited token" in cli("token", "create", "more", POOLDECK_TOKEN=token)
    assert "service account" in cli("user", "link", "robot")
    site.api.put("projects/vision/secrets/KEY/", json={"value": "open-sesame"})
    cli("user", "deactivate", "robot")
    assert site.client(token).get("me/").status_code == 401
    events = json.loads(cli("audit", "--project", "vision", "--json"))["results"]
    assert [event["kind"] for event in events] == ["secret", "rights", "pool", "rights", "rights"]
    assert "is_active to False" in (text := cli("audit", "--csv")) and "sesame" not in text and token not in text
