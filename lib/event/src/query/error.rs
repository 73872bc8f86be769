//! Why a query does not compile.

pub const MAX_NESTING: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueryError {
    #[error(
        "the operator `{0}` is not supported here; a query may use $and, $or and $nor, and on a field $eq, $ne, $in, \
         $nin, $gt, $gte, $lt, $lte, $not, $all, $size, $elemMatch, $exists, $type, $mod, $regex, $bitsAllSet, \
         $bitsAllClear, $bitsAnySet and $bitsAnyClear"
    )]
    Operator(String),
    #[error("`{operator}` needs {needs}")]
    Operand { operator: String, needs: &'static str },
    #[error("invalid regular expression: {0}")]
    Regex(String),
    #[error("the query is nested more than {MAX_NESTING} levels deep")]
    TooDeep,
    #[error("the query is not a valid Extended JSON object: {0}")]
    Syntax(String),
}
