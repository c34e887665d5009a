"""Reading the report in a browser."""

import contextlib
import threading


@contextlib.contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def steps(page):
    return [int(text.replace(",", "")) for text in texts(page, "#checkpoints tbody tr:not(.note) td:first-child")]


def lines(page, metric):
    traces = page.get_by_label(f"{metric} by step", exact=True).evaluate("chart => chart.data")
    return {trace["name"]: dict(zip(trace["x"], trace["y"], strict=True)) for trace in traces if "name" in trace}


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
