from tests.unit.agent.toolsets.reference import PAGE, current_page


def test_the_manual_matches_the_catalog():
    assert PAGE.read_text() == current_page(), "run: python -m tests.unit.agent.toolsets.reference"
