from pathlib import Path

import pytest
from support import make_case_toml

from tvmbench.case.load import load_cases
from tvmbench.cli.option_groups import hide_home_directory


@pytest.mark.parametrize("working_directory", ["alice/project", "alice", "."])
def test_hidden_path_omits_user_name_and_still_loads(tmp_path, monkeypatch, working_directory):
    (tmp_path / "alice/project").mkdir(parents=True)
    (file := tmp_path / "alice/mine.toml").write_text(make_case_toml("exp(x)"))
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    monkeypatch.chdir(tmp_path / working_directory)
    argument = hide_home_directory(str(file))
    assert "alice" not in argument
    assert [case.id for case in load_cases([Path(argument)])] == ["mine/it"]
