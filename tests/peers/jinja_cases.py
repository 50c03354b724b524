"""Small templates over Jinja's tests, filters and syntax and Python's methods."""

import itertools
import json
import random

VARIABLES = {
    "nothing": None,
    "yes": True,
    "zero": 0,
    "whole": -7,
    "real": 2.5,
    "empty": "",
    "digits": "42",
    "text": " Héllo, o'neil-McGee's \"wörld\" <b>&amp;\n\nsecond\tline\r\n\x1c",
    "word": "aXbXc_d",
    "no_items": [],
    "numbers": [3, 1, 2, 1],
    "words": ["b", "A", "it's", "a"],
    "mixed": [0.5, None, True, "a\n\\", {"k": [1.0]}],
    "no_keys": {},
    "mapping": {"b": 1, "A": "x", "c": None},
    "records": [{"role": "user", "n": 2, "a": {"b": 1}}, {"role": "tool", "n": 1}, {"role": "user", "n": 3}],
}
VALUES = [*VARIABLES, "missing"]

TESTS = """
    boolean callable defined undefined none true false integer float number string mapping sequence iterable
    odd even divisibleby(7) escaped eq(0) ne(1) lt(1) ge(0) in(numbers) in(word) in(mapping) sameas(true) sameas(none)
"""
FILTERS = """
    capitalize center(12) count d(1) default('x') default('x',true) dictsort dictsort(true) dictsort(by='key')
    dictsort(reverse=true) e first float float(1.5) forceescape indent indent(2,true) indent(width=1,blank=true)
    indent('>') int int(5) int(default=5) int(0,16) items|list join join(',') join(d=',') join(',',attribute='role') last
    length list lower max max(attribute='n') min min(case_sensitive=true) replace('X','-') replace('X','-',1)
    replace(2,3) reverse|list safe sort sort(true) sort(reverse=true)
    sort(attribute='n') sort(case_sensitive=true) string sum sum(attribute='n') sum(start=1) title tojson
    tojson(indent=2) tojson(true) tojson(false,1) tojson(indent='--') tojson(indent=none) trim trim('a')
    trim(chars='a') truncate(9) truncate(9,true,'~',0) truncate(length=20) unique|list unique(attribute='role')|list
    upper wordcount batch(3)|list batch(3,0)|list slice(3)|list map('string')|list
    map(attribute='role')|list map(attribute='a.b',default=0)|list select|list select('odd')|list reject('none')|list
    select('string')|list selectattr('a')|list selectattr('role','equalto','user')|list
    rejectattr('role','in',['tool'])|list selectattr('a','defined')|list groupby('role')|map('first')|list
"""
METHODS = """
    capitalize() casefold() center(12) center(11,'*') count('X') count('X',2) count(1) count('') endswith('d')
    endswith(('c','2')) endswith('X',0,2) expandtabs() find('X') find('l',5) find('X',-4,-1) find('',99) format(1)
    index('X') index(1) index('X',2) isalnum() isalpha() isascii() isdecimal() isdigit() islower() isnumeric() isspace()
    istitle() isupper() join(words) ljust(9,'.') lower() lstrip() lstrip('aX') partition('X') removeprefix('aX')
    removesuffix('_d') replace('X','') replace('X','',1) rfind('X') rfind('X',0,3) rindex('X') rjust(9) rpartition('X')
    rsplit() rsplit('X',1) rsplit(none,1) rsplit(maxsplit=2) rstrip() rstrip('d_') split() split('X') split('X',1)
    split('X',-1) split(none,1) split(sep='X',maxsplit=1) split('') splitlines() splitlines(true)
    splitlines(keepends=true) startswith('a') startswith(('b','4')) startswith('X',1) strip() strip(none) strip('ad')
    swapcase() title() upper() zfill(5) copy() get('b') get('z') get('c',1) get('z',1) items()|list keys()|list
    values()|list items()|length append(1) pop() update({})
"""
# `@` stands for each value.
OPERATIONS = [
    "@", "@ ~ ''", "[@]", "not @", "@ or 'x'", "@ == 0", "@ == ''", "@ == none", "@ > 0", "@ + 1", "@ + 'x'", "@ + [1]",
    "@ * 2", "@ / 2", "@ // 2", "@ % 2", "@ ** 2", "'a' in @", "1 in @", "@ in words", "@ in mapping", "@[0]",
    "@[-1]", "@[1:]", "@[::-1]", "@[:-9]", "@[9]", "@.b", "@['b']", "@.z.z", "'%s' | format(@)",
    "'{}'.format(@)", "@ is iterable and @ | length > 0", "@ is sequence and @ | length",
]  # fmt: skip
TEMPLATES = [
    "{% for x in @ | list %}{{ x }}{{ loop.index }}{{ loop.revindex0 }}{{ loop.last }}{% else %}none{% endfor %}",
    "{% for x in @ %}{{ x }}{% endfor %}",
    "{% for k, v in @ | items %}{{ k }}={{ v }};{% endfor %}",
    "{% if @ %}yes{% else %}no{% endif %}",
    "{% if records | selectattr('z') %}a{% endif %}{{ 'b' if no_items | map('int') }}{{ not numbers | reject }}",
    "{{ tools }} {{ documents }} {{ tools is iterable and tools | length > 0 }}",
    "{{ messages[0].thinking }}|{{ messages[0].reasoning_content }}|{{ messages[1].reasoning_content }}",
    "{% for x in numbers if x > 1 %}{{ loop.cycle('a', 'b') }}{{ loop.previtem }}{{ loop.length }}{% endfor %}",
    "{% for x in numbers %}{% if x == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for x in records %}{{ loop.changed(x.role) }}{% endfor %}",
    "{% for x in [[1, [2]]] recursive %}{{ loop(x) if x is iterable else x ~ loop.depth }}{% endfor %}",
    "{% set a = 1 %}{% for x in numbers %}{% set a = a + x %}{{ a }}{% endfor %}{{ a }}",
    "{% set ns = namespace({'a': 1}, b=2) %}{% set ns.a = ns.a + ns.b %}{{ ns.a }}",
    "{% set a, b = 1, 2 %}{% set c | upper %}x{{ a }}{% endset %}{{ b }}{{ c }}",
    "{% macro m(a, b=2) %}{{ a }}{{ b }}{% endmacro %}{{ m(1) }}{{ m(b=3, a=4) }}",
    "{% macro m() %}[{{ caller(1) }}]{% endmacro %}{% call(x) m() %}{{ x }}{% endcall %}{{ m is callable }}",
    "{% filter upper %}a{% endfilter %}{% with a = 1 %}{{ a }}{% endwith %}{% raw %}{{ a }}{% endraw %}",
    "a\n  {% if yes %}\n b\n  {%+ endif +%}\n{# c #}\n {{- ' d' }}\n\n",
    "{% set comma = joiner(', ') %}{% for x in numbers %}{{ comma() }}{{ x }}{% endfor %}",
    "{% set turn = cycler('a', 'b') %}{{ turn.next() }}{{ turn.next() }}{{ turn.next() }}",
    "{{ dict(a=1) }} {{ dict(mapping, z=1) }} {{ dict([('a', 1)]) }} {{ range(5, 0, -2) | list }}",
    "{{ (1, 2) }} {{ (1,) }} {{ 'a' 'b' }} {{ 1 if no }} {{ True }} {{ None }} {{ 1 < 2 < 3 }} {{ 1e3 }} {{ 1_000 }}",
    r"{{ '\u00e9\x41\101\t\\\'' }}",
    "{{ '%d %5.2f %03d' | format(1, 2.5, 7) }} {{ whole | abs }} {{ real | round }} {{ 2.71 | round(1, 'floor') }}",
    "{{ 1e-7 }} {{ [1e16, 1e-5] }} {{ [1e-7] | join }} {{ 1e22 | string }} {{ ' 7 ' | int }} {{ 2048 | filesizeformat }}",
    "{{ word is lower }} {{ word.upper() is upper }} {{ numbers[1:] is sequence }} {{ numbers[1:].index(2) }}",
    "{{ eos_token }} {{ pad_token }} {{ image_token }} {{ bos_token is defined }}",
    "{{ messages | tojson }}",
    "{{ '{:>4}{:.1f}{a}'.format('x', 2.25, a=1) }} {{ '{1}{0}'.format(1, 2) }}",
    "{{ 'ΑΣ'.lower() }} {{ 'ß'.upper() }} {{ ['\u00a0\u200b\x7fé👋'] }}",
    "{{ {'items': 1}['items'] }} {{ {1: 2} | tojson }} {{ {none: 1, true: 2} | tojson }}",
    "{% generation %}a{% endgeneration %}{{ strftime_now('%Y') | length }}",
]
MESSAGES = [
    {"role": "assistant", "reasoning_content": "a", "tool_calls": None},
    {"role": "assistant", "content": None, "reasoning": "b"},
]


def random_calls(count: int) -> list[str]:
    """String methods whose edge cases are many."""
    dice = random.Random(1)

    def text(most: int) -> str:
        return json.dumps("".join(dice.choices("aaB é海 \t\n\r\x1c-", k=dice.randint(0, most))), ensure_ascii=False)

    def arguments(method: str) -> list[object]:
        if method.endswith("split"):
            return [dice.choice(["none", text(1)]), dice.randint(-1, 3)]
        if method.endswith(("strip", "partition")):
            return [text(2)]
        if method in ["center", "zfill", "expandtabs", "splitlines", "title"]:
            return [dice.randint(0, 13)][: method != "title"]
        return [text(1), dice.randint(-9, 9), dice.randint(-9, 9)][: dice.randint(1, 3)]

    methods = """split rsplit strip rstrip partition rpartition center zfill expandtabs splitlines title find rfind count
        startswith endswith"""
    chosen = dice.choices(methods.split(), k=count)
    return [f"[{text(10)}.{method}({', '.join(map(str, arguments(method)))})]" for method in chosen]


def templates() -> list[str]:
    expressions = [f"@ is {test}" for test in TESTS.split()] + [f"@ | {name}" for name in FILTERS.split()]
    expressions += [f"@.{method}" for method in METHODS.split()] + OPERATIONS + random_calls(400)
    forms = ["{{ " + expression + " }}" for expression in expressions] + TEMPLATES
    cases = dict.fromkeys(form.replace("@", value) for form, value in itertools.product(forms, VALUES))
    # These filters fail on any other number.
    return [case for case in cases if not case.startswith(("{{ zero | map", "{{ zero | select", "{{ zero | reject"))]
