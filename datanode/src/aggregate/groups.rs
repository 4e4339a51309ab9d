//! Numbers the groups of decoded keys: by the kernels' index where it can, and otherwise by
//! DataFusion's hash tables.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use wingmate_flight_proto::semantics::canonical_floats;
use wingmate_kernels::KeyIndex;

pub enum Groups {
    /// No keys.
    One,
    Indexed(KeyIndex, SchemaRef),
    General(Box<dyn GroupValues>),
}

impl Groups {
    pub fn new(keys: Schema) -> Result<Self> {
        Ok(match KeyIndex::new(keys.fields().iter().map(|key| key.data_type().clone()).collect()) {
            Some(index) => Self::Indexed(index, Arc::new(keys)),
            None if keys.fields().is_empty() => Self::One,
            None => Self::General(new_group_values(Arc::new(keys), &GroupOrdering::None)?),
        })
    }

    /// Sets `groups` to the number of each row's group.
    pub fn intern(
        &mut self,
        keys: &[ArrayRef],
        rows: usize,
        groups: &mut Vec<usize>,
    ) -> Result<()> {
        match self {
            Self::One => *groups = vec![0; rows],
            Self::General(general) => general.intern(keys, groups)?,
            Self::Indexed(index, schema) => {
                let known = index.groups();
                if let Some(numbers) =
                    index.intern(&Vec::from_iter(keys.iter().map(canonical_floats)))?
                {
                    *groups = numbers.into_iter().map(|number| number as usize).collect();
                    return Ok(());
                }
                let general =
                    Self::General(new_group_values(Arc::clone(schema), &GroupOrdering::None)?);
                let earlier = std::mem::replace(self, general).finish()?;
                self.intern(
                    &Vec::from_iter(earlier.iter().map(|key| key.slice(0, known))),
                    known,
                    groups,
                )?;
                self.intern(keys, rows, groups)?;
            }
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        match self {
            Self::One => 1,
            Self::Indexed(index, _) => index.groups(),
            Self::General(general) => general.len(),
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::One => 0,
            Self::Indexed(index, _) => index.bytes(),
            Self::General(general) => general.size(),
        }
    }

    /// The keys, in the order of their groups.
    pub fn finish(self) -> Result<Vec<ArrayRef>> {
        match self {
            Self::One => Ok(Vec::new()),
            Self::Indexed(index, _) => Ok(index.finish()?),
            Self::General(mut general) => general.emit(EmitTo::All),
        }
    }
}
