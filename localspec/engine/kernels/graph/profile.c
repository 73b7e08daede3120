/* Where the time of passes goes, for `localspec bench --profile`. Passes take turns, so one table serves them all. */
#include "program.h"

enum { KINDS = 2 * (OP_OTHER + 1) }; /* each operation, and a product's rounding */

typedef struct {
    double seconds, steps, items;
} tally;

/* [is it the target's][kind][items, up to `widest`]. Column 0 has what runs alone between two steps. */
static struct {
    tally *table, *current;
    const ls_hook *target;
    int64_t widest;
    double since;
} profile;

void ls_profile_into(void *table, int64_t widest, const ls_hook *target) {
    profile.table = table;
    profile.widest = widest;
    profile.target = target;
}

void ls_profile_step(const ls_program *p, const ls_step *step, int64_t items) {
    if (!profile.table) return;
    const double now = ls_seconds();
    if (profile.current) profile.current->seconds += now - profile.since;
    profile.since = now;
    profile.current = NULL;
    if (!step) return;
    const ls_op op = step->node->op;
    const bool rounds =
        (op == OP_MUL_MAT || op == OP_MUL_MAT_ID) && step + 1 < p->steps + p->step_count && step[1].node == step->node;
    const int64_t kind = (p->hook == profile.target) * KINDS + 2 * op + rounds;
    profile.current = profile.table + kind * (profile.widest + 1) + LS_MIN(items, profile.widest);
    profile.current->steps += items > 0;
    profile.current->items += (double)items;
}
