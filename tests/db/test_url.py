import pytest

from pgflowq import ConfigurationError
from pgflowq.db.url import URL_VARIABLE, describe_url, parse_url, resolve_url


def test_the_argument_beats_the_environment_which_beats_the_local_cluster(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "deep").mkdir()
    monkeypatch.chdir(tmp_path / "deep")
    with pytest.raises(ConfigurationError, match=f"--database-url.*{URL_VARIABLE}.*db start"):
        resolve_url(None)

    (tmp_path / ".pgflowq").mkdir()
    (tmp_path / ".pgflowq" / "url").write_text("postgresql:///local\n")
    monkeypatch.setenv(URL_VARIABLE, "")
    assert resolve_url(None) == "postgresql:///local"
    monkeypatch.setenv(URL_VARIABLE, "postgresql:///environment")
    assert resolve_url(None) == "postgresql:///environment"
    assert resolve_url("postgresql:///given") == "postgresql:///given"


@pytest.mark.parametrize("scheme", ["postgresql", "postgres", "pgflowq", "PostgreSQL+psycopg"])
def test_every_scheme_means_the_same(scheme):
    assert parse_url(f" {scheme}://ann:p%40ss%2F@[::1]:6432/shop?sslmode=require\r\n") == {
        "user": "ann",
        "password": "p@ss/",
        "host": "::1",
        "port": "6432",
        "dbname": "shop",
        "sslmode": "require",
    }


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mysql://ann:secret@host/shop", "must start with"),
        ("postgresql://ann:p@secret@host/shop", "percent-encode"),
        ("postgresql://ann:secret/x@host/shop", "percent-encode"),
        ("postgresql://ann:secret%zz@host/shop", "percent-encode"),
        ("postgresql://ann:x/?secret=1@host/shop", "percent-encode"),
        ("postgresql://ann:secret@host/shop?sslmod=require", "sslmod"),
        ("postgres://ann@corp:secret@host/shop", "user name"),
        ("postgres://ann@corp@host/shop", "user name"),
        ('"postgres://ann:secret@host/shop"', "quote"),
        ("'postgres://ann:secret@host/shop'", "quote"),
        ("jdbc:postgresql://host/shop?password=secret", "jdbc"),
        ("DATABASE_URL=postgres://ann:secret@host/shop", "variable's name"),
        ("psql 'postgres://ann:secret@host/shop'", "psql command"),
        ("${DATABASE_URL}", "not been expanded"),
        ("postgresql:/ann:secret@host/shop", "after its scheme"),
        ("postgresql//ann:secret@host/shop", "after its scheme"),
        ("secret", "Its form is"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, cause):
    with pytest.raises(ConfigurationError, match=cause) as raised:
        parse_url(url)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "described"),
    [
        ("pgflowq://ann:secret@one:1,two:2/shop", "postgresql://ann:**@one:1,two:2/shop"),
        ("postgresql://ann@host/shop?password=secret", "postgresql://ann:**@host/shop"),
        ("host=/tmp/sockets dbname=shop", "postgresql://%2Ftmp%2Fsockets/shop"),
    ],
)
def test_a_description_has_no_password(url, described):
    assert describe_url(url) == described
