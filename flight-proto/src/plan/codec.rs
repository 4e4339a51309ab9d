//! Encodes our plan nodes inside DataFusion's encoding of a plan.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use bytes::{Buf, Bytes};
use datafusion::common::{Result, internal_datafusion_err, not_impl_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_distributed::DistributedCodec;
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_proto_converter, physical_plan_to_bytes_with_proto_converter,
};
use datafusion_proto::physical_plan::{
    PhysicalExtensionCodec, PhysicalPlanDecodeContext, PhysicalProtoConverterExtension,
};
use datafusion_proto::protobuf;
use prost::Message;
use serde::{Deserialize, Serialize};

use super::shallow::Shallow;
use super::{
    CollectKeys, Contenders, KeyFilter, Leading, Node, Nominate, Ranking, Scan, ScanPart,
    Unordered, operator,
};
use crate::ticket;
use crate::write::Sink;

#[derive(Debug)]
pub struct Codec;

#[derive(Serialize, Deserialize)]
enum Encoded {
    Scan { schema: Bytes, filter: Option<Bytes>, part: ScanPart },
    CollectKeys(KeyFilter),
    Unordered,
    Sink(Sink),
    Nominate(Ranking),
    Contenders { ranking: Ranking, schema: Bytes, partitions: usize },
    Leading(Leading),
}

pub fn encode_plan(plan: Arc<dyn ExecutionPlan>, context: &TaskContext) -> Result<Bytes> {
    let codec = DistributedCodec::new_combined_with_user(context.session_config());
    physical_plan_to_bytes_with_proto_converter(plan, &codec, &Shallow::default())
}

/// `context` supplies the functions that the plan names.
pub fn decode_plan(bytes: &[u8], context: &TaskContext) -> Result<Arc<dyn ExecutionPlan>> {
    let codec = DistributedCodec::new_combined_with_user(context.session_config());
    physical_plan_from_bytes_with_proto_converter(bytes, context, &codec, &Shallow::default())
}

pub(super) fn decode_message<M: Message + Default>(bytes: impl Buf) -> Result<M> {
    M::decode(bytes).map_err(|cause| internal_datafusion_err!("cannot decode a plan: {cause}"))
}

fn encode_schema(schema: &Schema) -> Result<Bytes> {
    Ok(protobuf::Schema::try_from(schema)?.encode_to_vec().into())
}

fn decode_schema(bytes: Bytes) -> Result<SchemaRef> {
    Ok(Arc::new(Schema::try_from(&decode_message::<protobuf::Schema>(bytes)?)?))
}

impl PhysicalExtensionCodec for Codec {
    fn try_encode(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        out: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let encoded = if let Some(scan) = operator::<Scan>(&plan) {
            let filter = scan
                .filter
                .as_ref()
                .map(|filter| converter.physical_expr_to_proto(filter, self))
                .transpose()?;
            Encoded::Scan {
                schema: encode_schema(&scan.schema)?,
                filter: filter.map(|filter| filter.encode_to_vec().into()),
                part: scan.part.clone(),
            }
        } else if let Some(collect) = operator::<CollectKeys>(&plan) {
            Encoded::CollectKeys(collect.0)
        } else if let Some(sink) = operator::<Sink>(&plan) {
            Encoded::Sink(Sink::clone(sink))
        } else if let Some(nominate) = operator::<Nominate>(&plan) {
            Encoded::Nominate(nominate.0)
        } else if let Some(contenders) = operator::<Contenders>(&plan) {
            let partitions = plan.properties().partitioning.partition_count();
            Encoded::Contenders {
                ranking: contenders.0,
                schema: encode_schema(&plan.schema())?,
                partitions,
            }
        } else if let Some(leading) = operator::<Leading>(&plan) {
            Encoded::Leading(Leading::clone(leading))
        } else if plan.is::<Node<Unordered>>() {
            Encoded::Unordered
        } else {
            return not_impl_err!("{} on a datanode", plan.name());
        };
        out.extend(ticket::encode(&encoded));
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        match (ticket::decode(bytes)?, inputs) {
            (Encoded::Scan { schema, filter, part }, []) => {
                let schema = decode_schema(schema)?;
                let context = PhysicalPlanDecodeContext::new(context, self);
                let decode = |filter| {
                    converter.proto_to_physical_expr(&decode_message(filter)?, &schema, &context)
                };
                Scan { filter: filter.map(decode).transpose()?, schema, part }.into_plan()
            }
            (Encoded::CollectKeys(filter), [input]) => {
                Ok(Node::over(CollectKeys(filter), Arc::clone(input)))
            }
            (Encoded::Sink(sink), [input]) => Ok(sink.over(Arc::clone(input))),
            (Encoded::Nominate(ranking), [input]) => Ok(Nominate(ranking).over(Arc::clone(input))),
            (Encoded::Contenders { ranking, schema, partitions }, [_]) => Ok(Node::plan(
                Contenders(ranking),
                inputs.to_vec(),
                decode_schema(schema)?,
                partitions,
            )),
            (Encoded::Leading(leading), [input]) if leading.fits(&input.schema()) => {
                Ok(Node::over(leading, Arc::clone(input)))
            }
            (Encoded::Unordered, [input]) => Ok(Unordered::over(Arc::clone(input))),
            _ => Err(internal_datafusion_err!("a plan node does not fit its inputs")),
        }
    }
}
