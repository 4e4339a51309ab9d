//! A pattern of the form `^head.*$`, which is how SQL takes a part out of a text, as a host out of a
//! URL. Finding groups is slow, so it is done only for the head, and once for texts that begin alike.

use std::rc::Rc;

use foldhash::HashMap;
use memchr::memchr;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::meta::Regex;
use regex_automata::nfa::thompson::Compiler;
use regex_automata::util::captures::Captures;
use regex_automata::{Anchored, Input};
use regex_syntax::hir::{Dot, Hir, HirKind, Look, Repetition};

use super::Template;

pub(super) struct Head<'a> {
    regex: Regex,
    captures: Captures,
    automaton: DFA,
    states: Cache,
    /// By the bytes that decide it. `None` where the pattern does not match.
    results: HashMap<&'a [u8], Option<Rc<str>>>,
    /// The latest of those, if it holds whatever follows its bytes. A dictionary's texts come sorted.
    latest: (Option<&'a [u8]>, Option<Rc<str>>),
}

impl<'a> Head<'a> {
    pub(super) fn of(pattern: &Hir) -> Option<Self> {
        let HirKind::Concat(parts) = pattern.kind() else { return None };
        let sub = Box::new(Hir::dot(Dot::AnyCharExceptLF));
        let rest_of_line = Hir::repetition(Repetition { min: 0, max: None, greedy: true, sub });
        let head = Hir::concat(parts.strip_suffix(&[rest_of_line, Hir::look(Look::End)])?.to_vec());
        if !head.properties().look_set_prefix().contains(Look::Start) {
            return None;
        }
        let regex = Regex::builder().build_from_hir(&head).ok()?;
        let automaton = Compiler::new().build_from_hir(&head).ok()?;
        let automaton = DFA::builder().build_from_nfa(automaton).ok()?;
        let (captures, states) = (regex.create_captures(), automaton.create_cache());
        let (results, latest) = Default::default();
        Some(Self { regex, captures, automaton, states, results, latest })
    }

    /// `None` if the head alone cannot tell, as for a text of several lines.
    pub(super) fn replace(&mut self, text: &'a str, template: &Template) -> Option<&str> {
        if memchr(b'\n', text.as_bytes()).is_some() {
            return None;
        }
        if !self.latest.0.is_some_and(|start| text.as_bytes().starts_with(start)) {
            let start = self.deciding_bytes(text)?;
            let result = self.results.entry(start).or_insert_with(|| {
                self.regex.captures(text, &mut self.captures);
                self.captures.is_match().then(|| {
                    let mut result = String::new();
                    template.expand(&self.captures, text, &mut result);
                    result.into()
                })
            });
            self.latest = ((start.len() < text.len()).then_some(start), result.clone());
        }
        Some(self.latest.1.as_deref().unwrap_or(text))
    }

    /// The start of the text, up to the byte after which no way of matching the head is left open.
    fn deciding_bytes(&mut self, text: &'a str) -> Option<&'a [u8]> {
        let input = Input::new(text).anchored(Anchored::Yes);
        let mut state = self.automaton.start_state_forward(&mut self.states, &input).ok()?;
        for (at, byte) in text.bytes().enumerate() {
            state = self.automaton.next_state(&mut self.states, state, byte).ok()?;
            if state.is_dead() {
                return Some(&text.as_bytes()[..=at]);
            }
        }
        Some(text.as_bytes())
    }
}
