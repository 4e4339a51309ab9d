//! `regexp_replace`. DataFusion's reads a `$` in the replacement as a group, and misreads some
//! patterns that have alternatives.

mod head;

use std::collections::hash_map::Entry;
use std::sync::Arc;

use arrow::array::{Array, AsArray, LargeStringBuilder, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, TypeSignature,
    Volatility,
};
use foldhash::HashMap;
use head::Head;
use regex_automata::meta::Regex;
use regex_automata::util::captures::Captures;

/// Of a column of patterns, this many are kept compiled.
const MAX_PATTERNS: usize = 256;

#[derive(Debug, PartialEq, Eq, Hash)]
struct RegexpReplace(Signature);

pub(super) fn function() -> Arc<ScalarUDF> {
    let texts = [3, 4].map(|count| TypeSignature::Uniform(count, vec![DataType::Utf8]));
    Arc::new(RegexpReplace(Signature::one_of(texts.into(), Volatility::Immutable)).into())
}

impl ScalarUDFImpl for RegexpReplace {
    fn name(&self) -> &str {
        "regexp_replace"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Utf8)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let args: Vec<_> = call.args.iter().map(|arg| arg.to_array(1)).collect::<Result<_>>()?;
        let args = Vec::from_iter(args.iter().map(AsArray::as_string::<i32>));
        let rule_at = |row: usize| {
            let [pattern, replacement, flags] =
                [1, 2, 3].map(|arg| args.get(arg).map_or(Some(""), |arg| text_at(arg, row)));
            Some([pattern?, replacement?, flags?])
        };
        // Without a column among them, all rows have one pattern, replacement and set of flags.
        let varies = args[1..].iter().any(|arg| arg.len() != 1);
        let run_rows = if varies { 1 } else { call.number_rows.max(1) };
        let mut replacers = HashMap::default();
        let (mut results, mut result) = (LargeStringBuilder::new(), String::new());
        for first in (0..call.number_rows).step_by(run_rows) {
            let Some(rule) = rule_at(first) else {
                results.append_nulls(run_rows);
                continue;
            };
            if replacers.len() > MAX_PATTERNS {
                replacers.clear();
            }
            let replacer = match replacers.entry(rule) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Replacer::new(rule)?),
            };
            for row in first..first + run_rows {
                result.clear();
                let text =
                    text_at(args[0], row).inspect(|text| replacer.replace(text, &mut result));
                results.append_option(text.map(|_| &result));
            }
        }
        Ok(ColumnarValue::Array(cast(&results.finish(), &DataType::Utf8)?))
    }
}

/// A constant has one value for all rows.
fn text_at(texts: &StringArray, row: usize) -> Option<&str> {
    let row = row.min(texts.len() - 1);
    texts.is_valid(row).then(|| texts.value(row))
}

struct Replacer<'a> {
    regex: Regex,
    captures: Captures,
    template: Template<'a>,
    replaces_all: bool,
    head: Option<Head<'a>>,
}

impl<'a> Replacer<'a> {
    fn new([pattern, replacement, flags]: [&'a str; 3]) -> Result<Self> {
        let mut parser = regex_syntax::ParserBuilder::new();
        for flag in flags.chars().filter(|&flag| flag != 'g') {
            match flag {
                'i' => parser.case_insensitive(true),
                'm' => parser.multi_line(true),
                's' => parser.dot_matches_new_line(true),
                'x' => parser.ignore_whitespace(true),
                _ => return exec_err!("regexp_replace has the flags g, i, m, s and x, not {flag}"),
            };
        }
        let pattern =
            parser.build().parse(pattern).map_err(|cause| exec_datafusion_err!("{cause}"))?;
        let regex = Regex::builder()
            .build_from_hir(&pattern)
            .map_err(|_| exec_datafusion_err!("the pattern of regexp_replace is too large"))?;
        let template = Template::new(replacement);
        let head = if template.has_whole_match() { None } else { Head::of(&pattern) };
        let (captures, replaces_all) = (regex.create_captures(), flags.contains('g'));
        Ok(Self { regex, captures, template, replaces_all, head })
    }

    fn replace(&mut self, text: &'a str, out: &mut String) {
        if let Some(result) = self.head.as_mut().and_then(|head| head.replace(text, &self.template))
        {
            return out.push_str(result);
        }
        let mut copied = 0;
        let mut substitute = |captures: &Captures| {
            if let Some(found) = captures.get_match() {
                out.push_str(&text[copied..found.start()]);
                self.template.expand(captures, text, out);
                copied = found.end();
            }
        };
        if self.replaces_all {
            self.regex.captures_iter(text).for_each(|captures| substitute(&captures));
        } else {
            self.regex.captures(text, &mut self.captures);
            substitute(&self.captures);
        }
        out.push_str(&text[copied..]);
    }
}

/// A replacement, as pieces of plain text that are each followed by a group or by nothing.
struct Template<'a>(Vec<(&'a str, Option<usize>)>);

impl<'a> Template<'a> {
    fn new(mut rest: &'a str) -> Self {
        let mut pieces = Vec::new();
        while let Some(at) = rest.find('\\') {
            let (plain, group, read) = match rest.as_bytes().get(at + 1) {
                Some(digit @ b'0'..=b'9') => (at, Some(usize::from(digit - b'0')), at + 2),
                Some(b'&') => (at, Some(0), at + 2),
                Some(b'\\') => (at + 1, None, at + 2),
                _ => (at + 1, None, at + 1),
            };
            pieces.push((&rest[..plain], group));
            rest = &rest[read..];
        }
        pieces.push((rest, None));
        Self(pieces)
    }

    fn has_whole_match(&self) -> bool {
        self.0.iter().any(|(_, group)| *group == Some(0))
    }

    fn expand(&self, captures: &Captures, text: &str, out: &mut String) {
        for (plain, group) in &self.0 {
            out.push_str(plain);
            out.extend(group.and_then(|group| Some(&text[captures.get_group(group)?.range()])));
        }
    }
}
