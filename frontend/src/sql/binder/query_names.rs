//! The names of a statement's WITH queries and of its other subqueries, which a plan does not tell apart.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Query, TableFactor, Visitor};

use crate::sql::normalize;

#[derive(Default)]
pub struct QueryNames {
    pub with: HashSet<String>,
    pub in_from: HashSet<String>,
}

impl Visitor for QueryNames {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        let queries = query.with.iter().flat_map(|with| &with.cte_tables);
        self.with.extend(queries.map(|query| normalize(&query.alias.name)));
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
        if let TableFactor::Derived { alias: Some(alias), .. } = factor {
            self.in_from.insert(normalize(&alias.name));
        }
        ControlFlow::Continue(())
    }
}
