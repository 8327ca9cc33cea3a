import pytest

from pgflowq import App

DAY = 86_400


@pytest.fixture
def app(module_url):
    app = App(module_url)
    yield app
    app.close()


@pytest.fixture
def flow(app, request):
    name = request.node.originalname
    return app.flow(name, queue="shared", base_delay=DAY, max_delay=DAY)
