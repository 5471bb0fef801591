"""Page layout and themes in a real browser."""

from playwright.sync_api import expect

PAGES = [
    *(
        "/",
        "/runs/",
        "/runs/1/",
        "/runs/1/tasks/1/",
        "/runs/404/",
        "/flows/",
        "/runs/?group=flow",
        "/settings/storage/",
    ),
    *(f"/runs/2/{tab}" for tab in ("", "charts/", "media/", "logs/", "files/", "files/1/", "code/")),
    *(f"/runs/compare/{tab}?runs=1,2" for tab in ("", "differences/", "scatter/", "media/")),
    *(
        "/compute/pools/",
        "/compute/queue/",
        "/compute/nodes/",
        "/compute/pools/lab/",
        "/compute/pools/lab/nodes/node-1/",
    ),
    *("/compute/pools/lab/add-node/", "/compute/pools/lab/settings/"),
    *("/settings/", "/settings/tokens/", "/settings/projects/default/", "/settings/users/", "/settings/alerts/"),
    "/compute/usage/",
]


def test_every_page_fits_a_phone_even_with_long_names(lab, visit):
    lab.wait_for(lab.submit("raise ValueError('y' * 900)", flow="x" * 200), "failed")
    lab.run_script("""
        import numpy
        long = "z" * 200
        with pooldeck.init(long, {long: long}, name=long, tags=[long[:100]], notes=long) as run:
            run.log({f"{long[:100]}/{long[:100]}": 1, long: 2})
            run.log_file(__file__, long)
            run.log_image(long, numpy.zeros((2, 2)), caption=long)
    """)
    page = visit(lab)
    page.set_viewport_size({"width": 390, "height": 800})
    for path in PAGES:
        assert page.goto(lab.url + path).ok == (path != "/runs/404/"), path
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path


def test_the_theme_follows_the_system_until_it_is_switched(lab, visit):
    page = visit(lab)

    def is_dark():
        return page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] < 128")

    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="Switch between light and dark").press("Enter")
    page.reload()
    assert not is_dark()


def test_the_openapi_page_lists_the_routes(lab, visit):
    # The page draws only the routes that are in view.
    expect(visit(lab, "/api/v1/docs/").locator('[data-path="/api/v1/alerts/"]')).to_be_visible()
