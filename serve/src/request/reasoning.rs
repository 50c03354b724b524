//! Whether the model thinks, and for how long. Clients mix the spellings, so every dialect takes them all.

use serde_json::{Map, Value};

use super::{Field, Result};

pub(crate) const SWITCH: &str = "enable_thinking";
const EFFORT: &str = "reasoning_effort";

/// All that [`Reasoning::read`] looks at.
pub(super) const FIELDS: [&str; 13] = [
    SWITCH,
    EFFORT,
    "chat_template_kwargs",
    "reasoning.effort",
    "reasoning.enabled",
    "reasoning.max_tokens",
    "thinking.type",
    "thinking.budget_tokens",
    "output_config.effort",
    "thinking_budget",
    "thinking_budget_tokens",
    "thinking_token_budget",
    "reasoning_budget",
];

#[derive(Clone, Default)]
pub(crate) struct Reasoning {
    options: Map<String, Value>,
    /// The dialect's, for when neither the request nor the server says.
    default: Option<bool>,
    /// The most tokens of reasoning. `usize::MAX` if the request asks for no limit.
    pub budget: Option<usize>,
}

impl Reasoning {
    /// Without a `default`, the template decides. Of the switches, the one that is read last wins.
    /// `changed_effort` is one that the conversation has set since its start.
    pub(super) fn read(request: &Field, default: Option<bool>, changed_effort: Option<&str>) -> Result<Self> {
        let reasoning = request.get("reasoning");
        let thinking = request.get("thinking");
        let kwargs = request.get("chat_template_kwargs");
        let effort = changed_effort.or(request.get(EFFORT).text()?).or(reasoning.get("effort").text()?);
        let by_type = match thinking.get("type").text()? {
            None | Some("auto") => None,
            Some("enabled" | "adaptive") => Some(true),
            // The second is off too, with short notes between calls that only Anthropic's models write.
            Some("disabled" | "between_tools") => Some(false),
            Some(_) => {
                return Err(thinking.get("type").invalid("must be enabled, adaptive, auto, between_tools or disabled"));
            }
        };
        let switches = [
            reasoning.get("effort").text()?.map(|effort| effort != "none"),
            // Programs send this with any model, also one that answers at once unless it is told to think.
            (request.get(EFFORT).text()? == Some("none")).then_some(false),
            changed_effort.map(|effort| effort != "none").filter(|_| default.is_none()),
            reasoning.get("enabled").flag()?,
            by_type,
            request.get(SWITCH).flag()?,
            // A template would take the string "false" for true.
            kwargs.get(SWITCH).flag()?,
        ];
        let mut options = Map::new();
        options.extend(switches.into_iter().flatten().last().map(|on| (SWITCH.into(), on.into())));
        // Qwen3.8's template knows only the levels low, medium and xhigh.
        let level = match effort.or(request.get("output_config").get("effort").text()?) {
            None | Some("none") => None,
            Some("minimal") => Some("low"),
            Some("high" | "max") => Some("xhigh"),
            level => level,
        };
        options.extend(level.map(|level| (EFFORT.into(), level.into())));
        let given = kwargs.object()?.into_iter().flatten().filter(|(_, value)| !value.is_null());
        options.extend(given.map(|(name, value)| (name.clone(), value.clone())));

        let budgets = [
            request.get("thinking_budget"),
            request.get("thinking_budget_tokens"),
            request.get("thinking_token_budget"),
            request.get("reasoning_budget"),
            thinking.get("budget_tokens"),
            reasoning.get("max_tokens"),
            kwargs.get("thinking_budget"),
        ];
        let budget = match budgets.iter().find(|field| !field.is_absent()) {
            Some(field) if field.is_unlimited() => Some(usize::MAX),
            Some(field) => field.count(0..=usize::MAX)?,
            None => None,
        };
        Ok(Self { options, default, budget })
    }

    /// Takes from `others` what this leaves open.
    pub fn complete(&mut self, others: &Self) {
        for (name, value) in &others.options {
            self.options.entry(name).or_insert_with(|| value.clone());
        }
        self.budget = self.budget.or(others.budget);
    }

    /// Whether the model is told to think, or not to.
    pub fn switch(&self) -> Option<bool> {
        self.options.get(SWITCH).and_then(Value::as_bool).or(self.default)
    }

    /// The template's variables.
    pub fn template_options(&self) -> Map<String, Value> {
        self.switch().map(|on| (SWITCH.into(), on.into())).into_iter().chain(self.options.clone()).collect()
    }
}
