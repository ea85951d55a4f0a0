import pytest

from setpoint_operator.manifest.documents import read_documents

TEXT = "# модель\nkind: Secret\nmodel: /models/модель\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_unicode_is_read_in_any_form(encoding):
    (document,) = read_documents(TEXT.encode(encoding), for_cluster=False)
    assert document == {"kind": "Secret", "model": "/models/модель"}


@pytest.mark.parametrize("encoding", ["cp1251", "shift-jis"])
def test_a_value_in_another_encoding_is_refused_and_not_garbled(encoding):
    with pytest.raises(ValueError, match=r"line 3: .*save the file as UTF-8"):
        read_documents(TEXT.encode(encoding), for_cluster=False)
