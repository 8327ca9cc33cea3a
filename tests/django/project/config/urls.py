import elsewhere.viewed  # noqa: F401

urlpatterns = []
