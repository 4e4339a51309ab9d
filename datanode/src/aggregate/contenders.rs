//! Runs the two halves of a search for the greatest groups; see [`wingmate_flight_proto::plan::Ranking`].

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float64Array, RecordBatch, UInt32Array, UInt64Array,
    new_null_array,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{cast, concat_batches, filter_record_batch, take, take_arrays};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type, SchemaRef};
use arrow::util::bit_util::{get_bit, set_bit};
use datafusion::common::Result;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use wingmate_flight_proto::plan::{Amount, Node, Operator, Ranking, operator};
use wingmate_flight_proto::transport::batch_bytes;
use wingmate_flight_proto::value::integer_range;

use super::groups::Groups;
use super::{AggregateScan, reservation};

/// One state in this many is nominated, and one in this many is sampled to find which.
const STATES_PER_NOMINEE: usize = 64;
const MIN_NOMINEES: usize = 1 << 10;
const MAX_NOMINEES: usize = 1 << 15;
/// Joining and indexing the nominees takes this many times their size.
const ELECTION_COPIES: usize = 12;
/// Amounts are compared as doubles. This covers their rounding, on the side of keeping a group.
const ROUNDING: f64 = 1e-9;

/// A query's partial states on this datanode, between the two halves: by ranking and thread.
#[derive(Default)]
pub struct HeldStates(Mutex<HashMap<(usize, usize), States>>);

type States = BoxStream<'static, Result<RecordBatch>>;

impl std::fmt::Debug for HeldStates {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("held states")
    }
}

#[derive(Debug)]
pub struct Nominating(pub Ranking, pub Arc<HeldStates>);

impl Operator for Nominating {
    const NAME: &str = "Nominating";

    fn execute(
        node: &Node<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let memory = reservation::<Self>(&context);
        let mut input = node.inputs[0].execute(partition, context)?.fuse();
        let scan = operator::<AggregateScan>(&node.inputs[0]).cloned();
        let (ranking, held, schema) =
            (node.operator.0, Arc::clone(&node.operator.1), node.schema());
        let nominees = async move {
            let mut states = Vec::new();
            while let Some(batch) = input.try_next().await? {
                let fits = memory.try_grow(batch_bytes(&batch)).is_ok();
                states.push(batch);
                if !fits {
                    break;
                }
            }
            let repeats = scan.filter(|_| input.is_done()).map(|scan| scan.repeats(partition));
            let nominees = nominate(ranking, &states, repeats, &schema)?;
            held.0
                .lock()
                .insert((ranking.id, partition), counted(states, memory).chain(input).boxed());
            Result::<_>::Ok(stream::iter([concat_batches(&schema, &nominees).map_err(Into::into)]))
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            node.schema(),
            stream::once(nominees).try_flatten(),
        )))
    }
}

fn counted(
    states: Vec<RecordBatch>,
    memory: MemoryReservation,
) -> BoxStream<'static, Result<RecordBatch>> {
    let release = move |batch: &RecordBatch| memory.shrink(batch_bytes(batch).min(memory.size()));
    stream::iter(states).inspect(release).map(Ok).boxed()
}

/// A group has at most `repeats` of the `states`; `None` if those are not all, or that is unknown.
fn nominate(
    ranking: Ranking,
    states: &[RecordBatch],
    repeats: Option<f64>,
    schema: &SchemaRef,
) -> Result<Vec<RecordBatch>> {
    let unseen = |bound: f64| {
        let nulls = schema.fields()[..=ranking.keys]
            .iter()
            .map(|field| new_null_array(field.data_type(), 1));
        let columns = nulls.chain([Arc::new(Float64Array::from(vec![bound])) as _]);
        RecordBatch::try_new(Arc::clone(schema), columns.collect())
    };
    let repeats = repeats.map(|repeats| if ranking.by == Amount::Sum { repeats } else { 1.0 });
    let Some((repeats, cutoff)) =
        repeats.filter(|repeats| repeats.is_finite()).zip(cutoff(ranking, states))
    else {
        return Ok(vec![unseen(f64::INFINITY)?]);
    };
    let (mut nominees, mut count) = (vec![unseen(repeats * cutoff)?], 0);
    for batch in states {
        let amounts = amounts(ranking, batch.column(ranking.amount));
        // Far too many mean that the sample misled.
        let Some(amounts) = amounts.filter(|_| count < 2 * max_nominees(ranking)) else {
            return Ok(vec![unseen(f64::INFINITY)?]);
        };
        let rows = UInt32Array::from_iter_values(
            (0..).zip(&amounts).filter(|(_, amount)| **amount > cutoff).map(|(row, _)| row),
        );
        count += rows.len();
        let mut columns = take_arrays(&batch.columns()[..ranking.keys], &rows, None)?;
        for less in [0.0, cutoff] {
            columns
                .push(Arc::new(rows.unary::<_, Float64Type>(|row| amounts[row as usize] - less)));
        }
        nominees.push(RecordBatch::try_new(Arc::clone(schema), columns)?);
    }
    Ok(nominees)
}

fn max_nominees(ranking: Ranking) -> usize {
    MAX_NOMINEES.max(4 * ranking.groups)
}

/// About the amount that the wanted number of nominees exceed. Any amount gives a right answer.
fn cutoff(ranking: Ranking, states: &[RecordBatch]) -> Option<f64> {
    let mut sample = Vec::new();
    for batch in states {
        // Scattered, because the states of several keys come in a pattern.
        let rows = batch.num_rows() as u64;
        let picked = (0..rows.div_ceil(STATES_PER_NOMINEE as u64))
            .map(|nth| ((nth * 0x9e37_79b9) as u32 as u64 * rows) >> 32);
        let picked =
            take(batch.column(ranking.amount), &UInt64Array::from_iter_values(picked), None)
                .ok()?;
        sample.extend(amounts(ranking, &picked)?);
    }
    let rank = sample.len().clamp(MIN_NOMINEES.max(4 * ranking.groups), max_nominees(ranking))
        / STATES_PER_NOMINEE;
    Some(if rank < sample.len() {
        *sample.select_nth_unstable_by(rank, |a, b| b.total_cmp(a)).1
    } else {
        nothing(ranking)
    })
}

/// The amount that changes no group's.
fn nothing(ranking: Ranking) -> f64 {
    if ranking.by == Amount::Sum { 0.0 } else { f64::MIN }
}

/// `None` unless a state can only raise its group's rank. A decimal is taken as its digits.
fn amounts(ranking: Ranking, states: &ArrayRef) -> Option<Vec<f64>> {
    let mut amounts: Vec<f64> = match states.data_type() {
        DataType::Float32 | DataType::Float64 => {
            cast(states, &DataType::Float64).ok()?.as_primitive::<Float64Type>().values().to_vec()
        }
        DataType::Decimal128(..) => {
            let float = |&sum: &i128| i64::try_from(sum).map_or(f64::NAN, |sum| sum as f64);
            states.as_primitive::<Decimal128Type>().values().iter().map(float).collect()
        }
        other
            if other.is_signed_integer()
                || integer_range(other).is_some() && other.is_temporal() =>
        {
            let ints = cast(states, &DataType::Int64).ok()?;
            ints.as_primitive::<Int64Type>().values().iter().map(|&int| int as f64).collect()
        }
        _ => return None,
    };
    if ranking.by == Amount::Min {
        amounts.iter_mut().for_each(|amount| *amount = -*amount);
    }
    if let Some(valid) = states.nulls().filter(|nulls| nulls.null_count() > 0) {
        let null = if ranking.nulls_first { f64::NAN } else { nothing(ranking) };
        (!valid.inner()).set_indices().for_each(|row| amounts[row] = null);
    }
    let usable = nothing(ranking)..f64::MAX;
    amounts.iter().fold(true, |all, amount| all & usable.contains(amount)).then_some(amounts)
}

#[derive(Debug)]
pub struct Electing {
    ranking: Ranking,
    held: Arc<HeldStates>,
    /// The hashes of the contenders' keys; `None` if any group may be one.
    contenders: OnceCell<Option<Hashes>>,
}

impl Electing {
    pub fn new(ranking: Ranking, held: Arc<HeldStates>) -> Self {
        Self { ranking, held, contenders: OnceCell::new() }
    }

    /// Without the memory for it, this datanode sends all its states. The parts of other groups
    /// that then arrive rank no higher than their wholes, and so are still not among the first.
    async fn elect(
        &self,
        input: Arc<dyn ExecutionPlan>,
        context: Arc<TaskContext>,
    ) -> Result<Option<Hashes>> {
        let memory = reservation::<Self>(&context);
        let (schema, mut nominees) = (input.schema(), Some(Vec::new()));
        // To its end in any case, as only then are this datanode's own states held.
        let mut batches = execute_stream(input, context)?;
        while let Some(batch) = batches.try_next().await? {
            nominees.take_if(|_| memory.try_grow(ELECTION_COPIES * batch_bytes(&batch)).is_err());
            nominees.iter_mut().for_each(|nominees| nominees.push(batch.clone()));
        }
        nominees.map_or(Ok(None), |nominees| {
            contenders(self.ranking, &concat_batches(&schema, &nominees)?)
        })
    }

    /// A group that only shares a contender's hash passes on every datanode, and so arrives whole.
    fn keep(&self, states: RecordBatch) -> Result<RecordBatch> {
        let Some(Some(contenders)) = self.contenders.get() else { return Ok(states) };
        let hashes = hashes(&states.columns()[..self.ranking.keys])?;
        let kept =
            BooleanBuffer::collect_bool(hashes.len(), |row| contenders.may_have(hashes[row]));
        Ok(filter_record_batch(&states, &BooleanArray::from(kept))?)
    }
}

impl Operator for Electing {
    const NAME: &str = "Electing";

    fn execute(
        node: &Node<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (electing, input) = (Arc::clone(&node.operator), Arc::clone(&node.inputs[0]));
        let states = async move {
            electing.contenders.get_or_try_init(|| electing.elect(input, context)).await?;
            // A datanode that had nothing to scan holds nothing.
            let held = electing.held.0.lock().remove(&(electing.ranking.id, partition));
            Result::<_>::Ok(stream::iter(held).flatten().map(move |states| electing.keep(states?)))
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            node.schema(),
            stream::once(states).try_flatten(),
        )))
    }
}

fn contenders(ranking: Ranking, nominees: &RecordBatch) -> Result<Option<Hashes>> {
    let (keys, rows) = (&nominees.columns()[..ranking.keys], nominees.num_rows());
    let [amounts, excesses] =
        [0, 1].map(|at| nominees.column(ranking.keys + at).as_primitive::<Float64Type>());
    let (mut groups, mut numbers) =
        (Groups::new(nominees.schema().project(&Vec::from_iter(0..ranking.keys))?)?, Vec::new());
    groups.intern(keys, rows, &mut numbers)?;
    let (is_sum, mut unseen) = (ranking.by == Amount::Sum, nothing(ranking));
    let (mut least, mut excess) = (vec![unseen; groups.len()], vec![0.0; groups.len()]);
    let join = |held: f64, part: f64| if is_sum { held + part } else { held.max(part) };
    for (row, &group) in numbers.iter().enumerate() {
        if amounts.is_null(row) {
            unseen = join(unseen, excesses.value(row));
        } else {
            least[group] = join(least[group], amounts.value(row));
            excess[group] += excesses.value(row);
        }
    }
    let most = match is_sum {
        true => excess.into_iter().map(|excess| unseen + excess).collect(),
        false => least.clone(),
    };
    if !(1..=least.len()).contains(&ranking.groups) {
        return Ok(None);
    }
    let last = *least.select_nth_unstable_by(ranking.groups - 1, |a, b| b.total_cmp(a)).1;
    let bar = last - last.abs() * ROUNDING;
    let reaching = hashes(keys)?.into_iter().zip(numbers).filter(|&(_, group)| most[group] >= bar);
    Ok((unseen < bar && bar.is_finite())
        .then(|| Hashes::new(reaching.map(|(hash, _)| hash).collect())))
}

/// A bit for the low part of each hash. About one other in a thousand has it too.
#[derive(Debug)]
struct Hashes(Vec<u8>);

impl Hashes {
    const BYTES_PER_HASH: usize = 128;

    fn new(hashes: Vec<u64>) -> Self {
        let mut bits =
            vec![0; (hashes.len() * Self::BYTES_PER_HASH).next_power_of_two().max(1 << 14)];
        let last = 8 * bits.len() - 1;
        hashes.into_iter().for_each(|hash| set_bit(&mut bits, hash as usize & last));
        Self(bits)
    }

    fn may_have(&self, hash: u64) -> bool {
        get_bit(&self.0, hash as usize & (8 * self.0.len() - 1))
    }
}

/// The same on every datanode.
fn hashes(keys: &[ArrayRef]) -> Result<Vec<u64>> {
    let mut hashes = vec![0; keys[0].len()];
    create_hashes(keys, &RandomState::with_seed(0), &mut hashes)?;
    Ok(hashes)
}
