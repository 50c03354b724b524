//! Turns llama.cpp's GBNF into the Lark that llguidance takes.
//!
//! GBNF is matched a character at a time, which would be slow. So each rule or repetition that leads to no recursion
//! becomes a terminal, which is matched as one regular expression.

mod parser;

use std::collections::HashMap;

use anyhow::{Context, Result};
use parser::{Expression, Parser};

pub(super) fn is_gbnf(text: &str) -> bool {
    Parser::new(text).rule_head().is_some()
}

pub(super) fn to_lark(text: &str) -> Result<String> {
    let rules = Parser::new(text).rules()?;
    let indices: HashMap<&str, usize> = rules.iter().enumerate().map(|(index, (name, _))| (*name, index)).collect();
    let mut writer = Writer { is_terminal: without_recursion(&rules, &indices)?, indices, lark: String::new() };
    let root = ["root", "start"].iter().find_map(|name| writer.indices.get(name)).context("it has no rule `root`")?;
    writer.lark = format!("start: {}\n", writer.symbol(*root));
    for (index, (_, body)) in rules.iter().enumerate() {
        let body = writer.expression(body, writer.is_terminal[index]);
        writer.lark += &format!("{}: {body}\n", writer.symbol(index));
    }
    Ok(writer.lark)
}

fn references<'a>(expression: &Expression<'a>) -> Vec<&'a str> {
    match expression {
        Expression::Text(_) => Vec::new(),
        Expression::Rule(name) => vec![name],
        Expression::Sequence(items) | Expression::Alternatives(items) => items.iter().flat_map(references).collect(),
        Expression::Repeat(item, _) => references(item),
    }
}

/// The rules that a topological sort reaches.
fn without_recursion(rules: &[(&str, Expression)], indices: &HashMap<&str, usize>) -> Result<Vec<bool>> {
    let mut users = vec![Vec::new(); rules.len()];
    let mut unsettled = vec![0; rules.len()];
    for (index, (_, body)) in rules.iter().enumerate() {
        for name in references(body) {
            users[*indices.get(name).with_context(|| format!("it has no rule `{name}`"))?].push(index);
            unsettled[index] += 1;
        }
    }
    let mut settled: Vec<usize> = (0..rules.len()).filter(|&index| unsettled[index] == 0).collect();
    while let Some(index) = settled.pop() {
        for &user in &users[index] {
            unsettled[user] -= 1;
            settled.extend((unsettled[user] == 0).then_some(user));
        }
    }
    Ok(unsettled.into_iter().map(|count| count == 0).collect())
}

struct Writer<'a> {
    indices: HashMap<&'a str, usize>,
    is_terminal: Vec<bool>,
    lark: String,
}

impl Writer<'_> {
    fn symbol(&self, index: usize) -> String {
        format!("{}{index}", if self.is_terminal[index] { 'R' } else { 'r' })
    }

    fn expression(&mut self, expression: &Expression, in_terminal: bool) -> String {
        let mut joined = |items: &[Expression], separator| {
            items.iter().map(|item| self.expression(item, in_terminal)).collect::<Vec<_>>().join(separator)
        };
        match expression {
            Expression::Text(text) => text.clone(),
            Expression::Sequence(items) if items.is_empty() => r#""""#.into(),
            Expression::Sequence(items) => joined(items, " "),
            Expression::Alternatives(items) => format!("({})", joined(items, " | ")),
            Expression::Rule(name) => self.symbol(self.indices[name]),
            Expression::Repeat(item, _)
                if !in_terminal && references(item).iter().all(|name| self.is_terminal[self.indices[name]]) =>
            {
                let body = self.expression(expression, true);
                let name = format!("T{}", self.lark.len());
                self.lark += &format!("{name}: {body}\n");
                name
            }
            Expression::Repeat(item, operator) => match **item {
                Expression::Repeat(..) => format!("({}){operator}", self.expression(item, in_terminal)),
                _ => format!("{}{operator}", self.expression(item, in_terminal)),
            },
        }
    }
}
