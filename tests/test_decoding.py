import io

import pytest

from roundel import decoding
from roundel.decoding import decode_text, open_text

RUSSIAN = "Река текла через старый город, и люди гуляли по берегу каждый вечер.\n"
CHINESE = "河流穿过古老的城市，人们每天晚上都在岸边散步。这是一个很好的地方。\n"
CZECH = "Řeka tekla starým městem a lidé se každý večer procházeli po břehu.\n"
SAMPLES = [
    ("cp1251", RUSSIAN),
    ("koi8-r", RUSSIAN),
    ("utf-16-le", RUSSIAN),
    ("gbk", CHINESE),
    ("utf-16", CHINESE),
    ("shift_jis", "日本語の文章は、漢字とひらがなとカタカナを使って書かれています。\n"),
    ("euc-kr", "강은 오래된 도시를 흐르고 사람들은 매일 저녁 강가를 걸었습니다.\n"),
    ("cp1253", "Το ποτάμι κυλούσε μέσα από την παλιά πόλη και οι άνθρωποι περπατούσαν.\n"),
    ("cp1250", "Rzeka płynęła przez stare miasto, a ludzie spacerowali wzdłuż brzegu.\n"),
    ("cp1252", "El niño comió mañana en España, ¿verdad? Sí, señor, está aquí.\n"),
    ("cp1252", "Não há ação sem reação, e São João é irmão.\n"),
    ("cp1252", "the price is £5\n"),
    ("cp1252", "a café"),
    ("utf-8", "# -*- coding: latin-1 -*-\ncafé était"),
    ("utf-16", "😀🙂 ∑∫ ∂ ▓▒░ @#$%^&*"),
]


def read(data, encoding=None):
    with open_text(io.BytesIO(data), "a.txt", encoding) as text:
        return text.file.read()


@pytest.mark.parametrize(("encoding", "text"), SAMPLES, ids=[name for name, _ in SAMPLES])
def test_encodings_are_recognised(encoding, text):
    assert decode_text((3 * text).encode(encoding)) == 3 * text


@pytest.mark.parametrize("encoding", ["gbk", "utf-8", "utf-16"])
@pytest.mark.parametrize("size", [8000, 8004, 8008])
def test_the_sample_may_end_inside_a_letter(monkeypatch, encoding, size):
    monkeypatch.setattr(decoding, "SAMPLE_BYTES", size)
    assert read((CHINESE * 300).encode(encoding)) == CHINESE * 300


def test_a_named_encoding_is_used():
    assert read(CZECH.encode("cp1250"), "Windows-1250") == CZECH
    with pytest.raises(ValueError, match=r"a\.txt is not all utf-8 text"):
        read(CZECH.encode("cp1250"), "utf-8")
    with pytest.raises(ValueError, match="no encoding 'hex'"):
        read(b"00", "hex")


def test_no_letter_of_a_mixed_file_is_dropped():
    with pytest.raises(ValueError, match=r"not all utf-8 text: it has .*caf\\xe9 \\xe9tait"):
        read(RUSSIAN.encode() + "café était".encode("cp1252"))
